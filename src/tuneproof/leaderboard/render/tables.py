"""Lays a leaderboard out as tables of text, which the terminal, the Markdown and the page then draw."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tuneproof.config.pipeline import BASE, WORDS
from tuneproof.durations import time_text
from tuneproof.leaderboard.render.phrases import (
    Run,
    has_several_models,
    is_recommended,
    judge_sentences,
    lift_text,
    measure_of,
    named_model,
    overlap_sentence,
    seen_sentence,
    warning_count,
    warning_sentences,
)
from tuneproof.leaderboard.schema import (
    Average,
    Interval,
    LeaderboardData,
    RejectedRun,
    ScoreRow,
    SupersededRecord,
    SweepCandidate,
    Transfer,
)
from tuneproof.leaderboard.stats.races import ENDINGS
from tuneproof.stages.scores import Probing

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
    kind: Literal["", "prose", "wrong", "flag"] = ""
    """Prose is tuneproof's own sentences, with code in backticks. The other kinds stand out on the page."""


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
    """The tables of one task."""

    title: str
    rows: list[ScoreRow]
    ranking: TextTable
    replies: list[TextTable]
    training: list[TextTable]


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


def _note(board: LeaderboardData, row: ScoreRow) -> Cell:
    fewer = f"on {row.items:,} items" if row.left_out else ""
    marks = ["recommended" if is_recommended(board, row) else "", fewer, warning_count(row)]
    return Cell(", ".join(filter(None, marks)), kind="flag" if row.warnings else "")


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


def _linked_record(run: Run) -> str | None:
    if isinstance(run, ScoreRow):
        return run.records[0]
    return run.record if isinstance(run, RejectedRun | SupersededRecord) else None


def _name_columns(board: LeaderboardData) -> CellMakers:
    with_model = has_several_models(board)
    return {
        "Run": lambda run: Cell(str(run.run), record=_linked_record(run)),
        "Model": lambda run: Cell(named_model(run, with_model)),
    }


def _ranked_columns(board: LeaderboardData) -> CellMakers:
    return {
        "Rank": lambda row: _number(row.rank, "{}"),
        **_name_columns(board),
        "Setup": lambda row: Cell(row.setup or ""),
    }


def sections(board: LeaderboardData) -> Iterator[Section]:
    for task in board.weights:
        if not (rows := [row for row in board.rows if row.task == task]):
            continue
        has_one_measure = len({row.measure for row in rows}) == 1
        columns = {
            **_ranked_columns(board),
            "Method": lambda row: Cell(_method(row)),
            f"Score ({rows[0].measure})" if has_one_measure else "Score": lambda row: _percent(row.score),
            **({} if has_one_measure else {"Measure": lambda row: Cell(row.measure)}),
            "Lift over base": _lift_over_base,
            "Parent": lambda row: Cell(row.parent or ""),
            "Lift over parent": _lift_over_parent,
            "Seeds": _seeds,
            "Each seed": _seed_scores,
            "Note": lambda row: _note(board, row),
        }
        caveats = dict.fromkeys(row.lift_caveat for row in rows)
        notes = [f"{rows[0].items + rows[0].left_out} items.", *caveats, overlap_sentence(board, task)]
        notes += [*map(seen_sentence, rows), *judge_sentences(board, task)]
        ranking = _table("", rows, columns, " ".join(filter(None, notes)))
        ranking = ranking._replace(warnings=list(warning_sentences(rows, has_several_models(board))))
        replies = [table for table in _replies(board, rows) if table.rows]
        training = [table for table in _training(board, rows) if table.rows]
        yield Section(task, rows, ranking, replies, training)


def _method(row: ScoreRow) -> str:
    if row.role == "level":
        return "linear model" if row.method == WORDS else "guessing"
    return {"control": "control", "imported": f"{row.method}, {row.verdict}"}.get(row.role, row.method)


def across_tasks(board: LeaderboardData) -> list[TextTable]:
    """Return the scores from `also_test`, the average across tasks and the tokens paid for, if there are any."""
    return [table for table in (_transfer(board), _average(board), _paid(board)) if table.rows]


def _paid(board: LeaderboardData) -> TextTable:
    columns: CellMakers = {
        "Task": lambda paid: Cell(paid.task),
        "Run": lambda paid: Cell(paid.run),
        "Server": lambda paid: Cell(paid.role),
        "Requests": lambda paid: _number(paid.requests, "{:,}"),
        "Read": lambda paid: _number(paid.prompt_tokens, "{:,}"),
        "Written": lambda paid: _number(paid.reply_tokens, "{:,}"),
        "Of that, reasoning": lambda paid: _number(paid.reasoning_tokens or None, "{:,}"),
        "Replies reused": lambda paid: _number(paid.reused or None, "{:,}"),
        "Note": lambda paid: Cell(paid.caveats, kind="prose"),
    }
    note = "As the servers count them, over all seeds and candidates. A reply that is reused is not paid for again."
    return _table("Tokens paid for", board.paid, columns, note)


def _average(board: LeaderboardData) -> TextTable:
    columns = _ranked_columns(board) | {"Score": lambda row: _percent(row.score), "Lift over base": _lift_over_base}
    measures = {row.task: row.measure for row in board.rows}
    weights = (f"{task} ({measures.get(task)}) {weight:g}" for task, weight in board.weights.items() if weight)
    note = f"Weights: {', '.join(weights)}."
    if {row.run for row in board.rows if row.rank} - {average.run for average in board.averages}:
        note += " Runs without a score on every task are left out, so the best on a task may be missing here."
    if not any(average.rank for average in board.averages):
        note += " Nothing is ranked here, because too few runs have all their scores on every task."
    return _table("Average across tasks", board.averages, columns, note)


def _transfer(board: LeaderboardData) -> TextTable:
    columns: CellMakers = {
        "Tested on": lambda run: Cell(run.task),
        "Trained on": lambda run: Cell(run.trained_on),
        **_name_columns(board),
        "Score there": lambda run: _percent(run.score),
        "Measure": lambda run: Cell(run.measure),
        "Lift over base": _lift_over_base,
        "Seeds": _seeds,
    }
    note = "A lift below zero is what the training lost on that task. These scores count towards no rank or average."
    return _table("Transfer and forgetting", board.transfer, columns, note)


def _percent_columns(rows: list[ScoreRow], shares: Callable[[ScoreRow], dict[Any, float]], form: str) -> CellMakers:
    """Return a column for each key that the `shares` of any row have."""

    def column(key: Any) -> Callable[[ScoreRow], Cell]:
        return lambda row: _percent(shares(row).get(key))

    return {form.format(key): column(key) for row in rows for key in shares(row)}


def _success(probing: Probing | None) -> Cell:
    return _percent(probing.success if probing else None)


def _first_turn(probing: Probing | None) -> Cell:
    return _number(probing.first_turn if probing else None, "{:.2f}")


def _replies(board: LeaderboardData, rows: list[ScoreRow]) -> Iterator[TextTable]:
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
        "Gained and lost are against the base model. Tokens are for one answer."
        + (" pass@K is the chance that one of K sampled replies is right." if any(row.pass_at for row in rows) else ""),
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
    if any(row.classes for row in rows):
        # The space keeps a class that is called "Run" apart from that column.
        columns = names | _percent_columns(rows, lambda row: row.classes, "{} ")
        yield _table("Score by class", rows, columns, "The grader's mean over the items whose answer is that class.")


def _training(board: LeaderboardData, rows: list[ScoreRow]) -> Iterator[TextTable]:
    names = _name_columns(board)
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
            "Caveat": lambda row: Cell(row.cost_caveat or "", kind="prose"),
        },
        "For one seed. Parents are the runs that it starts from or is taught by."
        + (f" {WORK}" if any(row.work_seconds for row in rows) else ""),
    )
    yield _table(
        "Sweeps",
        _by_examples([candidate for candidate in board.sweeps if candidate.task == rows[0].task]),
        {
            **names,
            "Values": lambda candidate: Cell(candidate.variant or ""),
            f"Validation score ({measure_of(rows)})": lambda candidate: _percent(candidate.validation_score),
            "Seeds": lambda candidate: _number(len(candidate.seeds), "{}"),
            "Chosen": lambda candidate: Cell("yes" if candidate.chosen else ""),
        },
        "Only the chosen values are scored on the test split.",
    )
    yield from _races(board, rows)


def _races(board: LeaderboardData, rows: list[ScoreRow]) -> Iterator[TextTable]:
    score = f"Validation score ({measure_of(rows)})"
    for published in (each for each in board.races if each.task == rows[0].task):
        race, of_model = published.race, f" of {published.model}" * has_several_models(board)
        yield _table(
            f"The race{of_model}",
            race.standings,
            {
                "Run": lambda standing: Cell(standing.run),
                "Offered": lambda standing: Cell(time_text(standing.offered), standing.offered),
                "Spent": lambda standing: Cell(time_text(standing.spent), standing.spent),
                "Winner": lambda standing: Cell(str(standing.leader or "")),
                "Seeds": lambda standing: _number(len(standing.seeds) or None, "{}"),
                score: lambda standing: _percent(standing.score),
                "In the end": lambda standing: Cell(ENDINGS[standing.ending]),
            },
            f"It took about {time_text(race.spent)} of {time_text(race.budget)}. Each run is offered the same time, "
            "less the training of what it builds on. Further seeds come out of what is left.",
        )
        yield _table(
            f"The candidates{of_model}",
            race.results,
            {
                "Round": lambda result: _number(result.round, "{}"),
                "Run": lambda result: Cell(result.candidate.run),
                "Values": lambda result: Cell(str(result.candidate)),
                "Final, on seed": lambda result: _number(
                    result.candidate.seed if result.candidate.is_final else None, "{}"
                ),
                score: lambda result: Cell("rejected") if result.score is None else _percent(result.score),
                "Time": lambda result: Cell(time_text(result.seconds), result.seconds),
            },
            "Each training that has a score passed the proof.",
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
        _table("Blocked: what it builds on was rejected or skipped", board.blocked, _seed_columns(board)),
        _table("Skipped: no sample earned a reward", board.skipped, _seed_columns(board)),
        _table("Unfinished", board.unfinished, _seed_columns(board)),
    ]
    return [table for table in tables if table.rows]


def superseded(board: LeaderboardData) -> list[TextTable]:
    columns: CellMakers = {
        **_seed_columns(board),
        "Model": lambda run: Cell(run.model or ""),
        "Date": lambda run: Cell(run.date or ""),
        "Split": lambda run: Cell(run.split or ""),
        "Score": lambda run: Cell("rejected") if run.score is None else _percent(run.score),
        "Items": lambda run: _number(run.items, "{:,}"),
        "Record": lambda run: Cell(run.record),
    }
    note = "The pipeline no longer has these recipes. They are not ranked, and may have had another test set or metric."
    return [_table("Superseded", board.superseded, columns, note)] if board.superseded else []
