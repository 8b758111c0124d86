"""Splits and samples by content, never by position: two generator seeds can share nearly all their questions."""

import hashlib
import heapq
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from xxhash import xxh3_64_intdigest

from tuneproof.tasks.example import Example

USUAL_TEST_SIZE = 200


def answer_hash(answer: str) -> int:
    return xxh3_64_intdigest(answer.encode())


class Index(NamedTuple):
    """All that is remembered of each row."""

    keys: list[str]
    answers: Sequence[int]

    @classmethod
    def of(cls, examples: Iterable[Example]) -> Self:
        keys, answers = [], array("Q")
        for example in examples:
            keys.append(example.content_key)
            answers.append(answer_hash(example.answer))
        return cls(keys, answers)

    def hold_out(self, rows: list[int], size: int | None, seed: int) -> list[int]:
        """The rows of `size` distinct prompts, by default a fifth and at most 200. Row order has no say."""
        keys = {self.keys[row] for row in rows}
        size = size or min(USUAL_TEST_SIZE, max(1, len(keys) // 5))
        held = set(heapq.nsmallest(size, keys, key=lambda key: _draw(f"{seed} {key}") if seed else key))
        return [row for row in rows if self.keys[row] in held]

    def sample(self, rows: list[int], size: int, seed: int) -> list[int]:
        """In their own order. A larger sample holds the smaller."""
        drawn = heapq.nsmallest(size, rows, key=lambda row: _draw(f"{seed} {self.keys[row]} {self.answers[row]}"))
        return sorted(drawn)


def _draw(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
