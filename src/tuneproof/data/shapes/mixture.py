"""Reads several sources as one, for a run whose `train` lists them. Each keeps its own format and columns."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tuneproof.data.example import Example
from tuneproof.data.formats.table import Row
from tuneproof.data.shapes.layout import ColumnLayout


class Mixture(NamedTuple):
    """Has what a training split needs of a `ColumnLayout`."""

    layouts: Sequence[ColumnLayout]
    images: None = None

    def rows(self) -> Iterator[tuple[str, Row]]:
        return ((_in_source(place, number), row) for number, _, place, row in self._rows())

    def examples(self, wanted: Container[int] | None = None) -> Iterator[Example]:
        for position, (number, layout, place, row) in enumerate(self._rows()):
            if wanted is None or position in wanted:
                yield layout.example(place, row).replace(place=_in_source(place, number))

    def lists_references(self, row: Row) -> bool:
        return any(layout.lists_references(row) for layout in self.layouts)

    def _rows(self) -> Iterator[tuple[int, ColumnLayout, str, Row]]:
        for number, layout in enumerate(self.layouts, 1):
            for place, row in layout.rows():
                yield number, layout, place, row


def _in_source(place: str, number: int) -> str:
    return f"{place} of source {number}"
