"""This module lays a leaderboard out as tables of text, which the terminal, the Markdown and the page then draw."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.schema import Average, Interval, LeaderboardData, ScoreRow

UNSURE = "n.s."


class Cell(NamedTuple):
    text: str
    order: float | None = None
    """A cell that shows a number sorts by this."""
    record: str | None = None
    """The cell can link to the details of this record."""


CellMakers = dict[str, Callable[[Any], Cell]]
"""This maps each heading to the function that makes its cell from a row of the leaderboard."""


class TextTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[Cell]]
    note: str = ""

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
    text = f"{100 * value:+.1f} [{100 * interval[0]:+.1f}, {100 * interval[1]:+.1f}]"
    return text if is_significant else f"{text} {UNSURE}"


def _lift(row: Any, prefix: str) -> Cell:
    if getattr(row, prefix) is None or row.run == BASE:
        return Cell("")
    value, interval, is_significant = (getattr(row, prefix + suffix) for suffix in ("", "_interval", "_significant"))
    return Cell(lift_text(value, interval, is_significant), value)


def _seeds(row: ScoreRow) -> Cell:
    if len(row.seeds) == row.seeds_planned:
        return _number(len(row.seeds) or None, "{}")
    rejected = f", {row.seeds_rejected} rejected" if row.seeds_rejected else ""
    return Cell(f"{len(row.seeds)} of {row.seeds_planned}{rejected}", len(row.seeds))


def has_several_models(board: LeaderboardData) -> bool:
    runs: list[Any] = [*board.rows, *board.rejected, *board.blocked, *board.skipped, *board.unfinished]
    return len({run.model for run in runs} - {None}) > 1


def _name_columns(board: LeaderboardData) -> CellMakers:
    with_model = has_several_models(board)
    return {
        "Run": lambda run: Cell(
            str(run.run), record=run.records[0] if isinstance(run, ScoreRow) else getattr(run, "record", None)
        ),
        "Model": lambda run: Cell(run.model if with_model and run.model else ""),
    }


def sections(board: LeaderboardData) -> Iterator[Section]:
    names = _name_columns(board)
    ranked = {"Rank": lambda row: _number(row.rank, "{}"), **names}
    scored = {"Score": lambda row: _percent(row.score), "Lift over base": lambda row: _lift(row, "lift")}
    if board.averages:
        weights = "Weights: " + ", ".join(f"{task} {weight:g}" for task, weight in board.weights.items()) + "."
        yield Section("Average across tasks", board.averages, _table("", board.averages, ranked | scored, weights), [])
    for task in board.weights:
        if not (rows := [row for row in board.rows if row.task == task]):
            continue
        columns = {
            **ranked,
            "Method": lambda row: Cell({"control": "control", "level": "guessing"}.get(row.role, row.method)),
            **scored,
            "Parent": lambda row: Cell(row.parent or ""),
            "Lift over parent": lambda row: _lift(row, "parent_lift"),
            "Seeds": _seeds,
        }
        ranking = _table("", rows, columns, f"{rows[0].items} items. {_overlap(board, task)}".strip())
        yield Section(task, rows, ranking, [table for table in _details(board, task, rows) if table.rows])


def _overlap(board: LeaderboardData, task: str) -> str:
    if not (overlap := board.overlap.get(task)):
        return ""
    if not overlap.exact + overlap.normalised + overlap.near:
        return "No test prompt was found in the training data."
    return (
        f"Training rows removed for repeating a test prompt: {overlap.exact} exactly, {overlap.normalised} but for "
        f"case or spacing. Test prompts with a near-duplicate left in training: {overlap.near}."
    )


def _details(board: LeaderboardData, task: str, rows: list[ScoreRow]) -> Iterator[TextTable]:
    names = _name_columns(board)

    def percent_columns(field: str, form: str) -> CellMakers:
        keys = dict.fromkeys(key for row in rows for key in getattr(row, field))
        return {form.format(key): lambda row, key=key: _percent(getattr(row, field).get(key)) for key in keys}  # type: ignore[misc]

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
            **percent_columns("pass_at", "pass@{}"),
        },
        "Gained, lost and p are against the base model. Unparsed: no single number, or none of the classes.",
    )
    yield _table(
        "Against the target",
        [row for row in rows if row.probing],
        {
            **names,
            "Success": lambda row: _percent(getattr(row.probing.get("greedy"), "success", None)),
            "First turn": lambda row: _number(getattr(row.probing.get("greedy"), "first_turn", None), "{:.2f}"),
            "Success on a tree": lambda row: _percent(getattr(row.probing.get("tree"), "success", None)),
            "First turn on a tree": lambda row: _number(getattr(row.probing.get("tree"), "first_turn", None), "{:.2f}"),
        },
        "The first turn is the mean over the items with a success. On a tree, any branch counts.",
    )
    yield _table(
        "Training",
        [row for row in rows if row.seeds],
        {
            **names,
            "Verdict": lambda row: Cell(row.verdict),
            "Tokens": lambda row: _number(row.tokens, "{:,.0f}"),
            "Device time": lambda row: _number(row.seconds, "{:,.0f} s"),
            "With its parents": lambda row: _number(row.total_seconds, "{:,.0f} s"),
            "Peak memory": lambda row: _number(row.peak_memory_mb, "{:,} MB"),
            "Fingerprint": lambda row: Cell(row.fingerprint[:12]),
        },
        "For one seed. Parents are the runs that it starts from or is taught by.",
    )
    if any(row.classes for row in rows):
        # The space keeps a class that is called "Run" apart from that column.
        yield _table("Score by class", rows, names | percent_columns("classes", "{} "))
    yield _table(
        "Sweeps",
        [candidate for candidate in board.sweeps if candidate.task == task],
        {
            **names,
            "Values": lambda candidate: Cell(candidate.variant or ""),
            "Validation score": lambda candidate: _percent(candidate.validation_score),
            "Seeds": lambda candidate: _number(len(candidate.seeds), "{}"),
            "Chosen": lambda candidate: Cell("yes" if candidate.chosen else ""),
        },
        "Only the chosen values are scored on the test split.",
    )


def _seed_columns(board: LeaderboardData) -> CellMakers:
    return {
        "Task": lambda run: Cell(run.task),
        **_name_columns(board),
        "Values": lambda run: Cell(run.variant or ""),
        "Seed": lambda run: _number(run.seed, "{}"),
    }


def unscored(board: LeaderboardData) -> list[TextTable]:
    """Return the tables of the runs that have no score."""
    tables = [
        _table(
            "Rejected", board.rejected, _seed_columns(board) | {"Reasons": lambda run: Cell("\n".join(run.reasons))}
        ),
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
    has_one_seed = any(len(row.seeds) == 1 for row in board.rows)
    unmeasured = " With one seed, seed variance is unmeasured." if has_one_seed else ""
    return (
        f"Greedy scores of {models or 'no model yet'} on the {board.split} split. Lifts are paired, in points, with "
        f"95% intervals; {UNSURE} is not significant. Runs that cannot be told apart share a rank.{unmeasured}"
    )
