"""Lays a leaderboard out as tables of text, which the terminal, the Markdown and the page then draw."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.schema import (
    Average,
    Interval,
    LeaderboardData,
    RejectedRun,
    ScoreRow,
    SupersededRecord,
    SweepCandidate,
    Transfer,
    UnscoredRun,
)
from tuneproof.stages.scores import Probing

UNSURE, TIES = "n.s.", "Ties with rank"
WORDS = "words"
"""The baseline that does not guess: a linear model on words."""
WORK = "Work is the core-seconds, or on GPUs the card-seconds, of the training steps alone, parents included."
LIMIT = re.compile(r"(?:^|, )limit = (\d+)")
"""Finds the number of training examples among a sweep candidate's values."""
CODE = re.compile(r'(?<![\w`\\])`(\w[\w .=/"-]*)`(?![\w`])')
"""Finds a key or a command in tuneproof's own sentences. It has no character that could be markup."""


class Cell(NamedTuple):
    text: str
    order: float | None = None
    """A cell that shows a number sorts by this."""
    record: str | None = None
    """The cell can link to the details of this record."""
    kind: Literal["", "prose", "wrong"] = ""
    """Prose is tuneproof's own sentences, with code in backticks. A wrong item's score stands out on the page."""


CellMakers = dict[str, Callable[[Any], Cell]]
"""By heading, the function that makes its cell from a row of the leaderboard."""


class TextTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[Cell]]
    note: str = ""
    warnings: Sequence[str] = ()

    @property
    def numeric(self) -> list[bool]:
        return [any(row[column].order is not None for row in self.rows) for column in range(len(self.headings))]


class Section(NamedTuple):
    title: str
    rows: Sequence[ScoreRow | Average]
    ranking: TextTable
    details: list[TextTable]


def _table(title: str, items: Iterable[Any], columns: CellMakers, note: str = "") -> TextTable:
    """Return a table with a row for each item. Columns that are empty throughout are left out."""
    rows = [[column(item) for column in columns.values()] for item in items]
    kept = [index for index in range(len(columns)) if any(row[index].text for row in rows)]
    headings = [list(columns)[index] for index in kept]
    return TextTable(title, headings, [[row[index] for index in kept] for row in rows], note)


def _number(value: float | None, form: str) -> Cell:
    return Cell("") if value is None else Cell(form.format(value), value)


def _percent(value: float | None) -> Cell:
    return _number(value, "{:.1%}")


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


def run_name(row: ScoreRow | Average | SweepCandidate | UnscoredRun, with_model: bool) -> str:
    return f"{row.run} on {row.model}" if with_model and row.model else str(row.run)


def _lift(value: float | None, interval: Interval | None, is_significant: bool | None) -> Cell:
    return Cell("") if value is None or interval is None else Cell(lift_text(value, interval, is_significant), value)


def _lift_over_base(row: ScoreRow | Average | Transfer) -> Cell:
    return Cell("") if row.run == BASE else _lift(row.lift, row.lift_interval, row.lift_significant)


def _lift_over_parent(row: ScoreRow) -> Cell:
    return _lift(row.parent_lift, row.parent_lift_interval, row.parent_lift_significant)


def _seeds(row: ScoreRow | Transfer) -> Cell:
    if len(row.seeds) == row.seeds_planned:
        return _number(len(row.seeds) or None, "{}")
    rejected = f", {row.seeds_rejected} rejected" if isinstance(row, ScoreRow) and row.seeds_rejected else ""
    return Cell(f"{len(row.seeds)} of {row.seeds_planned}{rejected}", len(row.seeds))


def _seed_scores(row: ScoreRow) -> Cell:
    return Cell(", ".join(f"{score:.1%}" for score in row.seed_scores) if len(row.seeds) > 1 else "")


def _warnings(rows: list[ScoreRow], with_model: bool) -> Iterator[str]:
    for row in rows:
        name = run_name(row, with_model)
        yield from (f"Warning for {name} ({warning.code}): {warning.message}" for warning in row.warnings)


def has_several_models(board: LeaderboardData) -> bool:
    runs: list[Any] = [*board.rows, *board.rejected, *board.blocked, *board.skipped, *board.unfinished]
    return len({run.model for run in runs} - {None}) > 1


def _linked_record(run: ScoreRow | Average | Transfer | SweepCandidate | UnscoredRun) -> str | None:
    if isinstance(run, ScoreRow):
        return run.records[0]
    return run.record if isinstance(run, RejectedRun | SupersededRecord) else None


def _name_columns(board: LeaderboardData) -> CellMakers:
    with_model = has_several_models(board)
    return {
        "Run": lambda run: Cell(str(run.run), record=_linked_record(run)),
        "Model": lambda run: Cell(run.model if with_model and run.model else ""),
    }


def sections(board: LeaderboardData) -> Iterator[Section]:
    names = _name_columns(board)
    ranked = {"Rank": lambda row: _number(row.rank, "{}"), **names, "Setup": lambda row: Cell(row.setup or "")}
    ties = {TIES: lambda row: _number(row.ties_with_rank, "{}")}
    scored = {"Score": lambda row: _percent(row.score), "Lift over base": _lift_over_base}
    if board.averages:
        note = "Weights: " + ", ".join(f"{task} {weight:g}" for task, weight in board.weights.items()) + "."
        if not any(average.rank for average in board.averages):
            note += " Nothing is ranked here, because no run that could be has all its scores on every task."
        elif {row.run for row in board.rows if row.rank} - {average.run for average in board.averages}:
            note += " Runs without a score on every task are left out, so the best on a task may be missing here."
        ranking = _table("", board.averages, ranked | scored | ties, note)
        yield Section("Average across tasks", board.averages, ranking, [])
    for task in board.weights:
        if not (rows := [row for row in board.rows if row.task == task]):
            continue
        columns = {
            **ranked,
            "Method": lambda row: Cell(_method(row)),
            **scored,
            "Parent": lambda row: Cell(row.parent or ""),
            "Lift over parent": _lift_over_parent,
            "Seeds": _seeds,
            "Each seed": _seed_scores,
            **ties,
        }
        notes = [f"{rows[0].items} items.", _overlap(board, task), *_judges(board, task)]
        ranking = _table("", rows, columns, " ".join(filter(None, notes)))
        ranking = ranking._replace(warnings=list(_warnings(rows, has_several_models(board))))
        yield Section(task, rows, ranking, [table for table in _details(board, task, rows) if table.rows])


def _method(row: ScoreRow) -> str:
    if row.role == "level":
        return "linear model" if row.method == WORDS else "guessing"
    return {"control": "control", "imported": f"{row.method}, {row.verdict}"}.get(row.role, row.method)


def transfer(board: LeaderboardData) -> list[TextTable]:
    """Return the table of the scores from `also_test`, if there are any."""
    columns: CellMakers = {
        "Tested on": lambda run: Cell(run.task),
        "Trained on": lambda run: Cell(run.trained_on),
        **_name_columns(board),
        "Score there": lambda run: _percent(run.score),
        "Lift over base": _lift_over_base,
        "Seeds": _seeds,
    }
    note = "A lift below zero is what the training lost on that task. These scores count towards no rank or average."
    return [_table("Transfer and forgetting", board.transfer, columns, note)] if board.transfer else []


def conclusions(board: LeaderboardData) -> list[tuple[str, list[str]]]:
    """Return each task with the lines of its conclusion."""
    return [(conclusion.task, conclusion.text.split("\n")) for conclusion in board.conclusions]


def _overlap(board: LeaderboardData, task: str) -> str:
    if not (overlap := board.overlap.get(task)):
        return ""
    return " ".join(overlap.sentences()) or "No test prompt was found in the training data."


def _judges(board: LeaderboardData, task: str) -> Iterator[str]:
    for judge in (judge for judge in board.judges if judge.task == task):
        yield (
            f"The judge {judge.model}, as the {' and the '.join(judge.uses)}, passed its trial: {judge.agreement}. "
            f"It was called {judge.calls:,} times, and {judge.cached:,} more verdicts came from the cache."
        )


def _percent_columns(rows: list[ScoreRow], shares: Callable[[ScoreRow], dict[Any, float]], form: str) -> CellMakers:
    """Return a column for each key that the `shares` of any row have."""

    def column(key: Any) -> Callable[[ScoreRow], Cell]:
        return lambda row: _percent(shares(row).get(key))

    return {form.format(key): column(key) for row in rows for key in shares(row)}


def _success(probing: Probing | None) -> Cell:
    return _percent(probing.success if probing else None)


def _first_turn(probing: Probing | None) -> Cell:
    return _number(probing.first_turn if probing else None, "{:.2f}")


def _details(board: LeaderboardData, task: str, rows: list[ScoreRow]) -> Iterator[TextTable]:
    names = _name_columns(board)
    yield _table(
        "Answers",
        [row for row in rows if row.model],
        {
            **names,
            "Gained": lambda row: _number(row.gained, "{:.4g}"),
            "Lost": lambda row: _number(row.lost, "{:.4g}"),
            "Exact p": lambda row: _number(row.lift_p, "{:.2g}"),
            "Truncated": lambda row: _percent(row.truncated),
            "Unparsed": lambda row: _percent(row.unparsed),
            **_percent_columns(rows, lambda row: row.pass_at, "pass@{}"),
            "Tokens read": lambda row: _number(row.prompt_tokens, "{:,.0f}"),
            "Tokens written": lambda row: _number(row.reply_tokens, "{:,.1f}"),
        },
        "Gained, lost and p are against the base model."
        + (
            " Unparsed: no single number, or none of the classes."
            if any(row.unparsed is not None for row in rows)
            else ""
        )
        + (" Tokens are for one answer." if any(row.prompt_tokens for row in rows) else ""),
    )
    yield _table(
        "Against the target",
        [row for row in rows if row.probing],
        {
            **names,
            "Success": lambda row: _success(row.probing.get("greedy")),
            "First turn": lambda row: _first_turn(row.probing.get("greedy")),
            "Success on a tree": lambda row: _success(row.probing.get("tree")),
            "First turn on a tree": lambda row: _first_turn(row.probing.get("tree")),
        },
        "The first turn is the mean over the items with a success. On a tree, any branch counts.",
    )
    yield _table(
        "Training",
        [row for row in rows if row.seconds is not None],
        {
            **names,
            "Verdict": lambda row: Cell(row.verdict),
            "Tokens": lambda row: _number(row.tokens, "{:,.0f}"),
            "Device time": lambda row: _number(row.seconds, "{:,.0f} s"),
            "With its parents": lambda row: _number(row.total_seconds, "{:,.0f} s"),
            "Work": lambda row: _number(row.work_seconds, "{:,.0f} s"),
            "Kept step": lambda row: Cell(", ".join(map(str, row.kept_steps))),
            "Peak memory": lambda row: _number(row.peak_memory_mb, "{:,} MB"),
            "Fingerprint": lambda row: Cell(row.fingerprint[:12]),
        },
        "For one seed. Parents are the runs that it starts from or is taught by."
        + (f" {WORK}" if any(row.work_seconds for row in rows) else ""),
    )
    if any(row.classes for row in rows):
        # The space keeps a class that is called "Run" apart from that column.
        yield _table("Score by class", rows, names | _percent_columns(rows, lambda row: row.classes, "{} "))
    yield _table(
        "Sweeps",
        _by_examples([candidate for candidate in board.sweeps if candidate.task == task]),
        {
            **names,
            "Values": lambda candidate: Cell(candidate.variant or ""),
            "Validation score": lambda candidate: _percent(candidate.validation_score),
            "Seeds": lambda candidate: _number(len(candidate.seeds), "{}"),
            "Chosen": lambda candidate: Cell("yes" if candidate.chosen else ""),
        },
        "Only the chosen values are scored on the test split.",
    )


def _by_examples(candidates: list[SweepCandidate]) -> list[SweepCandidate]:
    """Order a sweep over `limit` by it, so that it reads as the curve of score against examples."""
    sweeps = list(dict.fromkeys((candidate.model, candidate.run) for candidate in candidates))

    def place(candidate: SweepCandidate) -> tuple[int, int]:
        limit = LIMIT.search(candidate.variant or "")
        return sweeps.index((candidate.model, candidate.run)), int(limit[1]) if limit else 0

    return sorted(candidates, key=place)


def _seed_columns(board: LeaderboardData) -> CellMakers:
    return {
        "Task": lambda run: Cell(run.task),
        "Trained on": lambda run: Cell(run.trained_on or ""),
        **_name_columns(board),
        "Values": lambda run: Cell(run.variant or ""),
        "Seed": lambda run: _number(run.seed, "{}"),
    }


def unscored(board: LeaderboardData) -> list[TextTable]:
    """Return the tables of the runs that have no score."""
    reasons: CellMakers = {"Reasons": lambda run: Cell("\n".join(run.reasons), kind="prose")}
    tables = [
        _table("Rejected", board.rejected, _seed_columns(board) | reasons),
        _table("Blocked by a rejected run", board.blocked, _seed_columns(board)),
        _table("Skipped: no sample earned a reward at the gate", board.skipped, _seed_columns(board)),
        _table("Unfinished", board.unfinished, _seed_columns(board)),
    ]
    return [table for table in tables if table.rows]


def superseded(board: LeaderboardData) -> list[TextTable]:
    columns: CellMakers = {
        **_seed_columns(board),
        "Model": lambda run: Cell(run.model or ""),
        "Split": lambda run: Cell(run.split or ""),
        "Score": lambda run: Cell("rejected") if run.score is None else _percent(run.score),
        "Record": lambda run: Cell(run.record),
    }
    note = "The pipeline no longer has these recipes. They are not ranked, and may have had another test set."
    return [_table("Superseded", board.superseded, columns, note)] if board.superseded else []


def caption(board: LeaderboardData) -> str:
    models = ", ".join(dict.fromkeys(row.model for row in board.rows if row.model))
    sentences = [
        f"Greedy scores of {models or 'no model yet'} on the {board.split} split.",
        f"Lifts are paired, in points, with 95% intervals; {UNSURE} marks one that includes zero.",
        "No run is significantly worse than the best of its rank. Ranks allow for the number of runs compared, so "
        "they need more evidence than one lift does. So do the conclusions, whose intervals are therefore wider.",
    ]
    rows: list[ScoreRow | Average] = [*board.rows, *board.averages]
    if any(row.ties_with_rank for row in rows):
        sentences.append(f'"{TIES}" marks a run that cannot be told apart from one in a higher rank.')
    if any(row.setup for row in rows):
        sentences.append("Runs with different items or graders are ranked apart.")
    if board.sweeps:
        sentences.append("Intervals are wider after a sweep, which favours lucky seeds.")
    if any(len(row.seeds) == 1 for row in board.rows):
        sentences.append("With one seed, seed variance is unmeasured.")
    return " ".join(sentences)
