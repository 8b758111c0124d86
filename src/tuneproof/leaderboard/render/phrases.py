"""How a leaderboard's names, numbers and captions are worded, in tables and in sentences alike."""

from collections.abc import Iterable, Iterator

from tuneproof.leaderboard.schema import (
    Average,
    Conclusion,
    Interval,
    LeaderboardData,
    ScoreRow,
    SweepCandidate,
    Transfer,
    UnscoredRun,
)

UNSURE = "n.s."
OUTCOMES = {"winner": "clear winner", "tie": "tie", "undecided": "undecided", "uncontested": "no rival"}
"""A conclusion's outcome, as people read it."""
Run = ScoreRow | Average | Transfer | SweepCandidate | UnscoredRun


def lift_text(value: float, interval: Interval, is_significant: bool | None) -> str:
    text = f"{100 * value:+.1f} [{interval_end(interval[0])}, {interval_end(interval[1])}]"
    return text if is_significant else f"{text} {UNSURE}"


def interval_end(end: float) -> str:
    """Return it in points, with enough digits to show on which side of zero it lies."""
    if end == 0:
        return "0.0"
    return f"{100 * end:+.1f}" if abs(end) > 0.0005 else f"{100 * end:+.1g}"


def seconds_text(seconds: float) -> str:
    return f"{seconds:,.0f}" if seconds >= 9.95 else f"{seconds:.2g}"


def named_model(run: Run, with_model: bool) -> str:
    """Return the model that answers for a run, unless it is the pipeline's only one."""
    has_its_own = isinstance(run, ScoreRow) and run.model != run.pipeline_model
    return run.model or "" if with_model or has_its_own else ""


def run_name(run: Run, with_model: bool) -> str:
    return " on ".join(filter(None, [str(run.run), named_model(run, with_model)]))


def measure_of(rows: Iterable[ScoreRow]) -> str:
    """Name what the scores measure. One task has several measures only if its runs have different graders."""
    return " or ".join(dict.fromkeys(row.measure for row in rows))


def scored_by(board: LeaderboardData, task: str) -> str:
    """Return words such as "macro-F1 on 320 items", or none if the task has no score yet."""
    rows = [row for row in board.rows if row.task == task]
    counts = " or ".join(dict.fromkeys(f"{row.items + row.left_out:,}" for row in rows))
    return f"{measure_of(rows)} on {counts} items" if rows else ""


def seen_sentence(row: ScoreRow) -> str | None:
    """Say which items an imported run is not compared on, and what is not known of its training data."""
    if row.training_data == "unknown":
        return f"What {row.run} trained on is unknown, so it may have seen these items."
    if row.training_data is None:
        return None
    text = f"The training data of {row.run} held none of these items"
    if row.left_out:
        text = (
            f"The training data of {row.run} held {row.left_out:,} of the {row.items + row.left_out:,} items, "
            f"so it is scored and compared on the other {row.items:,}"
        )
    return f"{text}." if row.training_data == "known" else f"{text}, but a part of that data is unknown."


def is_recommended(board: LeaderboardData, row: ScoreRow) -> bool:
    picks = ((found.task, found.recommended_model, found.recommended) for found in board.conclusions)
    return (row.task, row.model, row.run) in picks


def warning_count(row: ScoreRow) -> str:
    count = len(row.warnings)
    return {0: "", 1: "1 warning"}.get(count, f"{count} warnings")


def warning_sentences(rows: list[ScoreRow], with_model: bool) -> Iterator[str]:
    for row in rows:
        name = run_name(row, with_model)
        yield from (f"Warning for {name} ({warning.code}): {warning.message}" for warning in row.warnings)


def has_several_models(board: LeaderboardData) -> bool:
    """Tell whether the pipeline repeats its runs on several models."""
    unscored = [*board.rejected, *board.blocked, *board.skipped, *board.unfinished]
    return len({*(row.pipeline_model for row in board.rows), *(run.model for run in unscored)} - {None}) > 1


def models_sentence(board: LeaderboardData) -> str:
    """Say which models answer: the pipeline's, and those that runs name for themselves."""
    listed = dict.fromkeys(row.pipeline_model for row in board.rows if row.pipeline_model)
    competitors = (row.model for row in board.rows if row.role != "reference")
    others = dict.fromkeys(model for model in competitors if model and model not in listed)
    if not listed:
        return ""
    besides = f" Some runs use {' or '.join(others)} instead." if others else ""
    return f"The model is {' or '.join(listed)}.{besides}"


def conclusion_heading(board: LeaderboardData, conclusion: Conclusion) -> str:
    """Return words such as "intents (clear winner; accuracy on 320 items)"."""
    details = [OUTCOMES[conclusion.outcome], scored_by(board, conclusion.task)]
    return f"{conclusion.task} ({'; '.join(filter(None, details))})"


def overlap_sentence(board: LeaderboardData, task: str) -> str:
    if not (overlap := board.overlap.get(task)):
        return ""
    return " ".join(overlap.sentences()) or "No test prompt was found in the training data."


def judge_sentences(board: LeaderboardData, task: str) -> Iterator[str]:
    for judge in (judge for judge in board.judges if judge.task == task):
        yield (
            f"The judge {judge.model}, as the {' and the '.join(judge.uses)}, passed its trial: {judge.agreement}. "
            f"It was called {judge.calls:,} times, and {judge.cached:,} more verdicts came from the cache."
        )


def _dates_sentence(board: LeaderboardData) -> str:
    if not (days := sorted({row.date for row in board.rows if row.date})):
        return ""
    return f"They date from {days[0]}." if len(days) == 1 else f"They date from {days[0]} to {days[-1]}."


def caption(board: LeaderboardData) -> str:
    sentences = [
        f"Scores are of greedy replies on the {board.split} split.",
        _dates_sentence(board),
        models_sentence(board),
        f"Lifts are paired, in points, with 95% intervals; {UNSURE} marks one that includes zero.",
        "A run of rank 1 could be the best of the ranked runs: none is clearly ahead, allowing for luck.",
    ]
    if any(row.setup for row in board.rows):
        sentences.append("Runs with different items or graders are ranked apart.")
    if any(len(row.seeds) == 1 for row in board.rows):
        sentences.append("With one seed, seed variance is unmeasured: a score is that adapter's, and not its method's.")
    return " ".join(filter(None, sentences))
