"""Reads a task's sources and chooses the rows of each split, for outlines.py. The rules are in data/splits/."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tuneproof.data.cells import as_text, cell
from tuneproof.data.hashing import example_hash, row_hash
from tuneproof.data.references import taught_replies
from tuneproof.data.shapes.description import cautions
from tuneproof.data.shapes.header import Header
from tuneproof.data.shapes.layout import ColumnLayout
from tuneproof.data.shapes.mixture import Mixture
from tuneproof.data.splits.drawing import hold_out, places, sample, sample_prompts
from tuneproof.data.splits.index import Index
from tuneproof.data.splits.leaks import Held, Leak, find_leaks
from tuneproof.data.splits.words import Vocabulary
from tuneproof.errors import InputError
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.recipes import HELD_OUT, Selection

LEAST_LEFT = 0.2
"""A split is refused if less than this share of its rows is left once the leaks are removed."""


class HashedSource:
    """Checks every row of a source in one pass, and keeps only its hashes, its place and its `Index`."""

    def __init__(self, split: SplitSource, vocabulary: Vocabulary) -> None:
        self.examples: list[bytes] = []
        self.rows: list[bytes] = []
        self.places: list[str] = []
        self.replies = array("I")
        self.lists_references = False
        selection, layout = split.selection, split.layout()
        layouts = layout.layouts if isinstance(layout, Mixture) else [layout]
        columns, is_strict = selection.columns, selection.near_duplicates == "remove"
        self.index = Index(vocabulary, columns.system is not None, is_strict, columns.is_unlabelled)
        group_columns = _group_columns(split, layouts)
        for example in layout.examples():
            self.lists_references = self.lists_references or layout.lists_references(example.row)
            self.rows.append(row_hash(example, split.path))
            self.examples.append(example_hash(example, self.rows[-1]))
            self.places.append(example.place)
            self.replies.append(len(taught_replies(example)))
            self.index.add(example, "".join([as_text(cell(example.row, column)) for column in group_columns]))
        self.index.close()
        self.cautions = tuple(map(cautions, layouts))


def _group_columns(split: SplitSource, layouts: Sequence[ColumnLayout]) -> list[str]:
    """Return each spelling of the `group` column. A run's own sources may come from elsewhere, and lack it."""
    if (group := split.selection.group) is None:
        return []
    headers = [Header(layout.table, layout.source) for layout in layouts]
    if split.label.run:
        headers = [header for header in headers if header.all_of([group])]
    return list(dict.fromkeys(header.find("group", group) for header in headers))


class Chosen(NamedTuple):
    """A split, with the positions of its rows in its source."""

    split: SplitSource
    source: HashedSource
    rows: list[int]
    leaks: dict[int, Leak]
    """The source's rows that repeat an item of the `earlier` splits."""
    earlier: list["Chosen"]
    echoes: int
    """So many more rows would be held out, if they were not among `Index.echoes`."""
    claimed: list[int]
    """The rows that no later split may have. A fraction also claims those that fall to it and that it does not use."""


def choose_rows(splits: Mapping[str, SplitSource]) -> list[Chosen]:
    """Choose each split's rows. A split comes after those that it names as `earlier`."""
    vocabulary = Vocabulary()
    sources: dict[str, HashedSource] = {}
    chosen: dict[str, Chosen] = {}
    for name, split in splits.items():
        if split.reading_key not in sources:
            sources[split.reading_key] = HashedSource(split, vocabulary)
        source, earlier = sources[split.reading_key], [chosen[other] for other in split.earlier.values()]
        rows, leaks = _remaining(split, source, earlier)
        if side := _side(split, source, rows):
            rows, leaks = [row for row in rows if row in side], {row: leaks[row] for row in leaks if row in side}
        echoes = source.index.echoes.intersection(rows) if split.label.split in HELD_OUT else set()
        if len(echoes) == len(rows):
            raise InputError(
                f"{split.name}: every gold repeats the reply before it, as at {source.places[rows[0]]}, so a model "
                'need only copy. End each conversation at its first such reply, or set `near_duplicates = "keep"`.'
            )
        rows = _drawn(split.selection, source.index, [row for row in rows if row not in echoes])
        if split.selection.held_out and not side:
            groups = {source.index.groups[row] for row in rows}
            echoes = {row for row in echoes if source.index.groups[row] in groups}
        claimed = sorted(side or rows) if split.selection.held_out else []
        chosen[name] = Chosen(split, source, rows, leaks, earlier, len(echoes), claimed)
    return list(chosen.values())


def _fraction(split: SplitSource) -> float | None:
    size = split.selection.held_out_size
    return size if isinstance(size, float) else None


def _side(split: SplitSource, source: HashedSource, remaining: list[int]) -> set[int] | None:
    """Return all rows that fall to the split, if its size is a fraction."""
    if (fraction := _fraction(split)) is None:
        return None
    drawn = places(source.index, str(split.label.split), split.selection.split_seed)
    side = {row for row, place in enumerate(drawn) if place < fraction}
    if side.isdisjoint(remaining):
        raise InputError(
            f"{split.name}: `{split.label.split}_size = {fraction}` leaves the {split.label.split} split empty. "
            f"{_by_chance(source)} Raise the fraction, add rows, or give a number of items."
        )
    return side


def _by_chance(source: HashedSource) -> str:
    rows = range(len(source.rows))
    draws = len(set(map(source.index.anchor, rows)))
    return f"Each prompt or group falls on a side by chance, and the {len(rows):,} rows have {draws:,}."


def _remaining(split: SplitSource, source: HashedSource, earlier: list[Chosen]) -> tuple[list[int], dict[int, Leak]]:
    """Return the rows that the earlier splits leave, and the leaks that were found among the others."""
    # A row that was held out of this very file did not leak into it.
    drawn = {other.source.examples[row] for other in earlier for row in other.claimed}
    offered = [row for row, example in enumerate(source.examples) if example not in drawn]
    keys = [f"`{other.split.label.split}_size`" for other in earlier if _fraction(other.split)]
    if keys and not offered:
        raise InputError(
            f"{split.name}: every row is held out, so none is left for {split.label.split}. {_by_chance(source)} "
            f"Lower {' or '.join(dict.fromkeys(keys))}, add rows, or give a number of items."
        )
    held = [
        Held(other.source.index, other.rows, other.source.rows, other.split.label.task == split.label.task)
        for other in earlier
    ]
    leaks = find_leaks(source.index, offered, source.rows, held) if held else {}
    leaks = _parted_copies(source.index, offered, earlier) | leaks
    keeps_repeats = split.selection.near_duplicates == "keep"
    rows = [row for row in offered if row not in leaks or (keeps_repeats and leaks[row].why == "repeats")]
    if not rows or len(rows) < LEAST_LEFT * len(offered):
        raise _too_little_left(split, source, len(rows), leaks, earlier)
    return rows, leaks


def _parted_copies(index: Index, rows: list[int], earlier: list[Chosen]) -> dict[int, Leak]:
    """Return the rows that are one item with a row that a fraction holds out. A number of items never parts them."""
    held = {
        other.source.index.items[row]: Leak("repeats", number, row)
        for number, other in enumerate(earlier)
        if _fraction(other.split)
        for row in other.rows
    }
    return {row: held[index.items[row]] for row in rows if index.items[row] in held}


def _too_little_left(
    split: SplitSource, source: HashedSource, left: int, leaks: dict[int, Leak], earlier: list[Chosen]
) -> InputError:
    splits = " or ".join(split.earlier)
    remedy = "Give each split its own items, or leave `test` out and set a small `test_size`."
    if not leaks and len(set(source.index.groups)) == 1 < len(set(source.index.items)):
        remedy = "They all belong together, as one `group` or conversation. Add others, or name a `test` file."
    if not left and all(leak.why in ("exact", "normalised") for leak in leaks.values()):
        left_for = f"none is left for {split.label.split}"
        return InputError(f"{split.name}: every prompt is in the {splits} split too, so {left_for}. {remedy}")
    row, leak = next(iter(leaks.items()))
    other = earlier[leak.split]
    if any(leak.why == "repeats" for leak in leaks.values()):
        if _fraction(other.split):
            remedy = "A fraction draws each copy of a text on its own, so hold out a number of items instead."
        remedy += (
            " If rows belong together, as those of one ticket do, name the column that says so with `group`."
            ' Only to reproduce a published split, set `near_duplicates = "keep"`.'
        )
    return InputError(
        f"{split.name}: {len(leaks):,} rows repeat an item of the {splits} split, as {source.places[row]} does "
        f"{other.source.places[leak.held_row]} of {other.split.name}. A model could answer those from memory, and "
        f"without them {f'only {left:,} rows are' if left else 'none is'} left for {split.label.split}. {remedy}"
    )


def _drawn(selection: Selection, index: Index, rows: list[int]) -> list[int]:
    if selection.held_out and not isinstance(selection.held_out_size, float):
        rows = hold_out(index, rows, selection.held_out_size, selection.split_seed)
    if not selection.limit:
        return rows
    if selection.limits_prompts:
        return sample_prompts(index, rows, selection.limit, selection.split_seed)
    # What a limit leaves of the held-out rows goes to training, so their answers must have no say in the draw.
    return sample(index, rows, selection.limit, selection.split_seed, by_prompt=selection.held_out)
