"""A sequence as the model takes it, with the places that carry loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class TokenRow(NamedTuple):
    ids: list[int]
    scored: Sequence[int] = ()
    """The positions of the tokens that carry loss, in order."""
    start: int = 0
    """The length of its prompt."""
    pictures: Any = None
    """The images in its prompt, as `Pictures`."""
    place: int = 0
    """Its index in its batch."""

    @classmethod
    def ending(cls, ids: Sequence[int], count: int) -> "TokenRow":
        """With loss on its last `count` tokens."""
        return cls(list(ids), range(len(ids) - count, len(ids)), len(ids) - count)

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.start]

    @property
    def context(self) -> list[int]:
        """The tokens that the scored ones are predicted from."""
        return self.ids[: self.scored[-1]]

    @property
    def targets(self) -> list[int]:
        return [self.ids[position] for position in self.scored]

    def mask(self) -> list[int]:
        scored = set(self.scored)
        return [int(position in scored) for position in range(len(self.ids))]

    def plus(self, ids: Sequence[int], scored: Sequence[bool] = ()) -> "TokenRow":
        added = [len(self.ids) + offset for offset, is_scored in enumerate(scored) if is_scored]
        return self._replace(ids=[*self.ids, *ids], scored=[*self.scored, *added])


RowScorer = Callable[[Sequence[TokenRow]], list[list[float]]]
"""For each row, a model's log-probs of its scored tokens."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
