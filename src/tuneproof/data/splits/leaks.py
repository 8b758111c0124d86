"""Decides which rows a split must lose because an earlier split holds them out, for planning/outlines.py."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tuneproof.data.splits.index import Index
from tuneproof.data.splits.repeats import Side, find_repeats

Why = Literal["exact", "normalised", "repeats", "grouped"]
"""The counts of `Overlap`, in stages/scores.py, have these names."""


class Held(NamedTuple):
    """A held-out split."""

    index: Index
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
    marks: dict[object, tuple[int, int]] = {}
    passed: dict[int, tuple[int, int]] = {}
    prompts = set()
    for number, split in reversed(list(enumerate(held))):
        for row in split.rows:
            group = split.index.named_groups[row] if split.shares_groups else None
            marks |= dict.fromkeys([*split.index.spellings(row), split.row_hashes[row], group], (number, row))
            passed |= dict.fromkeys(split.index.earlier_keys(row), (number, row))
            prompts.add(split.index.prompts[row])
    marks.pop(None, None)

    leaks = {}
    for row in rows:
        if found := marks.get(index.keys[row]):
            leaks[row] = Leak("exact" if index.prompts[row] in prompts else "normalised", *found)
        elif found := marks.get(index.named_groups[row]):
            leaks[row] = Leak("grouped", *found)
        elif (found := marks.get(row_hashes[row])) or (
            found := passed.get(index.keys[row]) or next(filter(None, map(marks.get, index.earlier_keys(row))), None)
        ):  # Another task puts the same row in other words.
            leaks[row] = Leak("repeats", *found)

    others = Side(index.passages, [row for row in rows if row not in leaks])
    for repeat in find_repeats([Side(split.index.passages, split.rows) for split in held], others, index.keys):
        leaks.setdefault(repeat.row, Leak("repeats", repeat.side, repeat.held_row))
    return leaks
