"""A leaderboard as tables of text, which the terminal, the Markdown and the page each draw in their own way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.schema import Average, Board, Interval, ScoreRow

UNSURE = "n.s."


class Cell(NamedTuple):
    text: str
    order: float | None = None
    """What it sorts by, if it is a number."""
    record: str | None = None
    """The record whose details it can link to."""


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


def _sheet(title: str, items: Iterable[Any], columns: dict[str, Callable[[Any], Cell]], note: str = "") -> TextTable:
    """Columns that are empty throughout are left out."""
    rows = [[column(item) for column in columns.values()] for item in items]
    kept = [index for index in range(len(columns)) if any(row[index].text for row in rows)]
    return TextTable(
        title, [list(columns)[index] for index in kept], [[row[index] for index in kept] for row in rows], note
    )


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
    values = [getattr(row, prefix + suffix) for suffix in ("", "_interval", "_significant")]
    return Cell(lift_text(*values), values[0])


def _seeds(row: ScoreRow) -> Cell:
    if len(row.seeds) == row.seeds_planned:
        return _number(len(row.seeds) or None, "{}")
    rejected = f", {row.seeds_rejected} rejected" if row.seeds_rejected else ""
    return Cell(f"{len(row.seeds)} of {row.seeds_planned}{rejected}", len(row.seeds))


def has_several_models(board: Board) -> bool:
    runs: list[Any] = [*board.rows, *board.rejected, *board.blocked, *board.skipped, *board.unfinished]
    return len({run.model for run in runs} - {None}) > 1


def _naming(board: Board) -> dict[str, Callable[[Any], Cell]]:
    is_needed = has_several_models(board)
    return {
        "Run": lambda run: Cell(
            str(run.run), record=run.records[0] if isinstance(run, ScoreRow) else getattr(run, "record", None)
        ),
        "Model": lambda run: Cell(run.model if is_needed and run.model else ""),
    }


def sections(board: Board) -> Iterator[Section]:
    names = _naming(board)
    ranked = {"Rank": lambda row: _number(row.rank, "{}"), **names}
    scored = {"Score": lambda row: _percent(row.score), "Lift over base": lambda row: _lift(row, "lift")}
    if board.averages:
        weights = "Weights: " + ", ".join(f"{task} {weight:g}" for task, weight in board.weights.items()) + "."
        yield Section("Average across tasks", board.averages, _sheet("", board.averages, ranked | scored, weights), [])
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
        ranking = _sheet("", rows, columns, f"{rows[0].items} items. {_overlap(board, task)}".strip())
        yield Section(task, rows, ranking, [sheet for sheet in _details(board, task, rows) if sheet.rows])


def _overlap(board: Board, task: str) -> str:
    if not (overlap := board.overlap.get(task)):
        return ""
    if not overlap.exact + overlap.normalised + overlap.near:
        return "No test prompt was found in the training data."
    return (
        f"Training rows removed for repeating a test prompt: {overlap.exact} exactly, {overlap.normalised} but for "
        f"case or spacing. Test prompts with a near-duplicate left in training: {overlap.near}."
    )


def _details(board: Board, task: str, rows: list[ScoreRow]) -> Iterator[TextTable]:
    names = _naming(board)

    def each(field: str, form: str) -> dict[str, Callable[[Any], Cell]]:
        keys = dict.fromkeys(key for row in rows for key in getattr(row, field))
        return {form.format(key): lambda row, key=key: _percent(getattr(row, field).get(key)) for key in keys}  # type: ignore[misc]

    yield _sheet(
        "Answers",
        [row for row in rows if row.model],
        {
            **names,
            "Gained": lambda row: _number(row.gained, "{:.4g}"),
            "Lost": lambda row: _number(row.lost, "{:.4g}"),
            "Exact p": lambda row: _number(row.lift_p, "{:.2g}"),
            "Truncated": lambda row: _percent(row.truncated),
            "Unparsed": lambda row: _percent(row.unparsed),
            **each("pass_at", "pass@{}"),
        },
        "Gained, lost and p are against the base model. Unparsed: no single number, or none of the classes.",
    )

    yield _sheet(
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
    yield _sheet(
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
        yield _sheet("Score by class", rows, names | each("classes", "{} "))
    yield _sheet(
        "Sweeps",
        [candidate for candidate in board.sweeps if candidate.task == task],
        {
            **names,
            "Values": lambda candidate: Cell(candidate.variant or ""),
            "Validation score": lambda candidate: _percent(candidate.validation_score),
            "Seeds": lambda candidate: _number(len(candidate.seeds), "{}"),
            "Chosen": lambda candidate: Cell("yes" * candidate.chosen),
        },
        "Only the chosen values are scored on the test split.",
    )


def _absent(board: Board) -> dict[str, Callable[[Any], Cell]]:
    return {
        "Task": lambda run: Cell(run.task),
        **_naming(board),
        "Values": lambda run: Cell(run.variant or ""),
        "Seed": lambda run: _number(run.seed, "{}"),
    }


def absences(board: Board) -> list[TextTable]:
    """The runs that have no score."""
    sheets = [
        _sheet("Rejected", board.rejected, _absent(board) | {"Reasons": lambda run: Cell("\n".join(run.reasons))}),
        _sheet("Blocked by a rejected run", board.blocked, _absent(board)),
        _sheet("Skipped: no sample earned a reward at the gate", board.skipped, _absent(board)),
        _sheet("Unfinished", board.unfinished, _absent(board)),
    ]
    return [sheet for sheet in sheets if sheet.rows]


def superseded(board: Board) -> list[TextTable]:
    columns: dict[str, Callable[[Any], Cell]] = {
        **_absent(board),
        "Model": lambda run: Cell(run.model or ""),
        "Split": lambda run: Cell(run.split or ""),
        "Score": lambda run: Cell("rejected") if run.score is None else _percent(run.score),
        "Record": lambda run: Cell(run.record),
    }
    note = "The pipeline no longer has these recipes. They are not ranked, and may have had another test set."
    return [_sheet("Superseded", board.superseded, columns, note)] if board.superseded else []


def caption(board: Board) -> str:
    models = ", ".join(dict.fromkeys(row.model for row in board.rows if row.model))
    unmeasured = " With one seed, seed variance is unmeasured." * any(len(row.seeds) == 1 for row in board.rows)
    return (
        f"Greedy scores of {models or 'no model yet'} on the {board.split} split. Lifts are paired, in points, with "
        f"95% intervals; {UNSURE} is not significant. Runs that cannot be told apart share a rank.{unmeasured}"
    )
