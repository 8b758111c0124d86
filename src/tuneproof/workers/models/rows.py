"""A sequence of token ids with the positions that carry loss, as samplers, scorers and trainers pass it around."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple


class TokenRow(NamedTuple):
    """For example, `TokenRow([5, 6, 7, 8], scored=[2, 3], start=2)` has the prompt [5, 6] and loss on 7 and 8."""

    ids: list[int]
    scored: Sequence[int] = ()
    """The positions of the tokens that carry loss, in order."""
    start: int = 0
    pictures: Any = None
    """The prompt's `PromptImages`, if it has any."""
    place: int = 0
    """The row's index in its batch."""

    @classmethod
    def ending(cls, ids: Sequence[int], count: int) -> "TokenRow":
        """Return a row with loss on its last `count` tokens."""
        return cls(list(ids), range(len(ids) - count, len(ids)), len(ids) - count)

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.start]

    @property
    def context(self) -> list[int]:
        """The tokens that the scored ones are predicted from."""
        return self.ids[: self.scored[-1]]

    @property
    def scored_ids(self) -> list[int]:
        return [self.ids[position] for position in self.scored]

    def mask(self) -> list[int]:
        scored = set(self.scored)
        return [int(position in scored) for position in range(len(self.ids))]

    def plus(self, ids: Sequence[int], scored: Sequence[bool] = ()) -> "TokenRow":
        """Return this row with `ids` appended. `scored` says which of them carry loss."""
        added = [len(self.ids) + offset for offset, is_scored in enumerate(scored) if is_scored]
        return self._replace(ids=[*self.ids, *ids], scored=[*self.scored, *added])


RowScorer = Callable[[Sequence[TokenRow]], list[list[float]]]
"""A scorer returns, for each row, a model's log-probs of its scored tokens."""


def without_repeats(rows: Iterable[TokenRow], limit: int) -> list[TokenRow]:
    """Return the first `limit` rows that score something new. A token after a prefix seen before is not scored."""
    kept: list[TokenRow] = []
    for row in rows:
        if len(kept) == limit:
            break
        shared = max((common_length(row.ids, other.ids) for other in kept), default=0)
        if scored := [position for position in row.scored if position >= shared]:
            kept.append(row._replace(scored=scored))
    return kept


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((position for position, (left, right) in pairs if left != right), min(len(first), len(second)))
