"""Splits and samples by content, never by position: two generator seeds can share nearly all their questions."""

import hashlib
import heapq
from array import array
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, Self

from xxhash import xxh3_64_intdigest

from tuneproof.data.formats.table import Row

USUAL_TEST_SIZE, TEST_SHARE = 200, 5


def answer_hash(answer: str) -> int:
    return xxh3_64_intdigest(answer.encode())


class IndexEntry(NamedTuple):
    """A row, with what splitting needs to know of its example."""

    key: str
    answer: str
    place: str
    row: Row


def contenders(entries: Iterable[IndexEntry], taken: Container[str], size: int | None, seed: int) -> list[IndexEntry]:
    """The taken entries, and a few others from which `hold_out` picks just what it would pick from all."""
    needed = size or TEST_SHARE * USUAL_TEST_SIZE
    kept: list[IndexEntry] = []
    worst, crowded = None, 2 * needed
    for entry in entries:
        if worst is None or entry.key in taken or _rank(entry.key, seed) <= worst:
            kept.append(entry)
        if len(kept) > crowded:
            if len(ranks := sorted({_rank(one.key, seed) for one in kept if one.key not in taken})) >= needed:
                worst = ranks[needed - 1]
                kept = [one for one in kept if one.key in taken or _rank(one.key, seed) <= worst]
            crowded = 2 * len(kept)
    return kept


class Index(NamedTuple):
    """All that is remembered of each row."""

    keys: list[str]
    answers: Sequence[int]

    @classmethod
    def of(cls, entries: Iterable[IndexEntry]) -> Self:
        keys, answers = [], array("Q")
        for entry in entries:
            keys.append(entry.key)
            answers.append(answer_hash(entry.answer))
        return cls(keys, answers)

    def hold_out(self, rows: list[int], size: int | None, seed: int) -> list[int]:
        """The rows of `size` distinct prompts, by default a fifth and at most 200. Row order has no say."""
        keys = {self.keys[row] for row in rows}
        size = size or min(USUAL_TEST_SIZE, max(1, len(keys) // TEST_SHARE))
        held = set(heapq.nsmallest(size, keys, key=lambda key: _rank(key, seed)))
        return [row for row in rows if self.keys[row] in held]

    def sample(self, rows: list[int], size: int, seed: int) -> list[int]:
        """In their own order. A larger sample holds the smaller."""
        drawn = heapq.nsmallest(size, rows, key=lambda row: _draw(f"{seed} {self.keys[row]} {self.answers[row]}"))
        return sorted(drawn)


def _rank(key: str, seed: int) -> str:
    return _draw(f"{seed} {key}") if seed else key


def _draw(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
