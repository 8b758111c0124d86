"""Groups test items by their value in a column, for `show --by` and `compare --by`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tuneproof.data.cells import as_text, cell, named
from tuneproof.data.example import Example
from tuneproof.errors import InputError, suggest
from tuneproof.leaderboard.items import ScoredRun, examples_by_item
from tuneproof.leaderboard.run_scores import RunScores
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.metrics import F1_OF

MOST_VALUES, FEWEST_ITEMS = 100, 5
"""If a column has more values than a table lists, only the commonest that have this many items get a slice."""
WIDEST_VALUE = 60
ABSENT = object()


class Slice(NamedTuple):
    value: str | None
    """The cell as text, which may be empty. None pools the values that have no slice of their own."""
    ids: list[str]
    values: int = 1

    @property
    def name(self) -> str:
        if self.value is None:
            return f"({self.values:,} other values)"
        text = " ".join(self.value.split()) or "(empty)"
        return text if len(text) <= WIDEST_VALUE else f"{text[: WIDEST_VALUE - 3]}..."

    def plain(self) -> dict[str, object]:
        return {"value": self.value, "values": self.values, "items": len(self.ids)}


def slices_of(found: ScoredRun, ids: Iterable[str], column: str) -> list[Slice]:
    """Return these items of a run's test set by value, commonest first. An item counts for each value of its rows."""
    if not (examples := examples_by_item(found)):
        raise InputError(
            f"--by: the rows that {found.title} was scored on are not on this machine, and records hold no text. "
            "Copy results/stages/ from the machine that scored it, or run the pipeline here."
        )
    column = _known(column, examples)
    by_value: dict[str, list[str]] = {}
    for key in ids:
        for value in dict.fromkeys(composed(as_text(cell(example.row, column))) for example in examples[key]):
            by_value.setdefault(value, []).append(key)
    slices = [Slice(value, by_value[value]) for value in sorted(by_value, key=lambda v: (-len(by_value[v]), v))]
    if len(slices) <= MOST_VALUES:
        return slices
    listed = [each for each in slices[: MOST_VALUES - 1] if len(each.ids) >= FEWEST_ITEMS]
    rest = slices[len(listed) :]
    return [*listed, Slice(None, list(dict.fromkeys(key for each in rest for key in each.ids)), len(rest))]


def is_measured(run: RunScores) -> bool:
    """Tell whether the metric means anything on the run's items. The F1 of a class does not, if none is of it."""
    of_one = [rows for rows in run.class_rows.values() if rows.metric.startswith(F1_OF)]
    return all(int(rows.metric.removeprefix(F1_OF)) in rows.gold for rows in of_one)


def slices_note(run: RunScores, slices: Sequence[Slice]) -> str:
    """Say what a reader of a table of these slices must know."""
    notes = ["Each row has its own 95% interval, so about one in twenty misses."]
    if run.class_rows:
        notes.append("A row's score counts only the classes that its own items have.")
    if any(each.value is None for each in slices):
        notes.append(f"The column has over {MOST_VALUES} values, so the rare ones are pooled.")
    if sum(len(each.ids) for each in slices) > len(run.item_ids.split()):
        notes.append("An item whose rows have several values counts for each.")
    return " ".join(notes)


def _known(column: str, examples: Mapping[str, Sequence[Example]]) -> str:
    """Return the column as the rows spell it."""
    rows = [example.row for own in examples.values() for example in own]
    if any(cell(row, column, ABSENT) is not ABSENT for row in rows):
        return column
    names = dict.fromkeys(name for row in rows for name in row)
    if len(alike := named([column], names)) == 1:
        return alike[0]
    remedy = suggest(column, names) if names else "They have no columns."
    raise InputError(f"--by: no test row has the column {column!r}. {remedy}")
