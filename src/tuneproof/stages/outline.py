"""What planning found when it read a split, which the data stage then freezes."""

from collections.abc import Iterable, Iterator
from itertools import chain, starmap

from tuneproof.stages.scores import Overlap
from tuneproof.storage import Frozen


class Outline(Frozen):
    """A split's rows, counts and digests. `DataRecipe` explains the first four digests."""

    examples: str
    rows: str
    prompts: str
    removed: str
    places: str
    """The digest of where the examples stand in their source."""
    spans: list[tuple[int, int]]
    """The positions of the split's rows in the source, as ranges."""
    copies: dict[int, str]
    """For a held-out row whose item has several spellings, the id under which they count as one."""
    overlap: Overlap | None
    repeats: list[tuple[int, str, int]]
    """Each row that nearly repeats a held-out example, with the name of that split and the example's index there."""
    size: int
    sample: list[int]
    golds: list[int]
    """With `sample`, the positions in the source of the rows that make the split's `Survey`."""
    distinct: int = 0
    """The number of different prompts."""
    replies: int = 0
    """The number of replies that SFT teaches, which is one for each reference."""
    lists_references: bool = False
    """Some answer in the source was read as a list of golds."""
    has_items_in_system_messages: bool = False
    cautions: tuple[tuple[str, ...], ...] = ()
    """For each of the split's sources: which rows are left out, and which unused columns may matter."""

    def positions(self) -> Iterator[int]:
        return chain.from_iterable(starmap(range, self.spans))

    def items(self, pools_references: bool) -> int:
        """Count the examples that a stage samples from."""
        return self.distinct if pools_references else self.size


def spans_of(rows: Iterable[int]) -> list[tuple[int, int]]:
    """Return rising numbers as ranges."""
    spans: list[tuple[int, int]] = []
    for row in rows:
        start = spans.pop()[0] if spans and spans[-1][1] == row else row
        spans.append((start, row + 1))
    return spans
