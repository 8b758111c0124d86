"""Decides which rows a split must lose because an earlier split holds them out, for planning/resolve/splitting.py."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tuneproof.data.splits.index import Index
from tuneproof.data.splits.lookalikes import Side
from tuneproof.data.splits.repeats import find_repeats

Why = Literal["exact", "normalised", "repeats", "grouped"]
"""The counts of `Overlap`, in stages/scores.py, have these names."""


class Held(NamedTuple):
    """A held-out split."""

    source: Index
    rows: Sequence[int]
    row_hashes: Sequence[bytes]
    """For each row of its source, the hash of the source's own fields."""
    shares_groups: bool
    """It belongs to the same task, so its `group` column means the same."""


class Leak(NamedTuple):
    why: Why
    split: int
    held_row: int
    """The row gives away this row of that held-out split."""


def find_leaks(index: Index, rows: Sequence[int], row_hashes: Sequence[bytes], held: Sequence[Held]) -> dict[int, Leak]:
    """Return those of the `rows` that repeat a held-out item, each with the plainest reason."""
    # A held-out row is known by its prompt, by its group, and by its fields, which another task may word otherwise.
    marks: dict[object, tuple[int, int]] = {}
    # These are the prompts that held-out conversations pass through.
    passed: dict[int, tuple[int, int]] = {}
    prompts = set()
    for number, split in reversed(list(enumerate(held))):
        for row in split.rows:
            group = split.source.named_groups[row] if split.shares_groups else None
            marks |= dict.fromkeys([*split.source.spellings(row), split.row_hashes[row], group], (number, row))
            passed |= dict.fromkeys(split.source.earlier_keys(row), (number, row))
            prompts.add(split.source.prompts[row])
    marks.pop(None, None)

    leaks = {}
    for row in rows:
        if found := marks.get(index.keys[row]):
            leaks[row] = Leak("exact" if index.prompts[row] in prompts else "normalised", *found)
        elif found := marks.get(index.named_groups[row]):
            leaks[row] = Leak("grouped", *found)
        elif found := marks.get(row_hashes[row]) or passed.get(index.keys[row]):
            leaks[row] = Leak("repeats", *found)
        elif reached := [marks[key] for key in index.earlier_keys(row) if key in marks]:
            leaks[row] = Leak("repeats", *reached[0])

    others = Side(index.passages, [row for row in rows if row not in leaks])
    sides = [Side(split.source.passages, split.rows) for split in held]
    for row, number, held_row in find_repeats(sides, others, index.keys):
        leaks.setdefault(row, Leak("repeats", number, held_row))
    return leaks
