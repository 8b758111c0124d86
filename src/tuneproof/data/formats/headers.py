"""Tells the header of a CSV file or a sheet from a title above it, and from a row of data below it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tuneproof.data.formats.table import IsHeader, Match
from tuneproof.errors import InputError


class Line(NamedTuple):
    """One of a table's first lines, cut into cells. A CSV file's line is given once for each separator."""

    number: int
    cells: list[str]
    separator: str = ""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(lines: Sequence[Line], is_header: IsHeader) -> Line | None:
    """Return the first line that names the wanted columns, unless a line above it could be the header too."""
    lines = [line for line in lines if line.filled]
    headers = [line for line in lines if is_header(line.cells)]
    # A title such as "Question" names a column too, but alone.
    best = min(headers or _by_usual_separator(lines), key=lambda line: line.filled == 1, default=None)
    if best is None or (match := is_header(best.cells)) == Match.NAMED:
        return best
    if match == Match.KNOWN and all(line.number != best.number - 1 for line in lines):
        return best  # A blank line parts it from notes such as "Exported by,Ana".
    # A row of data may hold "question" as its class. Its table starts at the first line that is as wide.
    readings = {line.separator: line for line in lines if line.number == best.number and line.filled > 1}
    readings[best.separator] = best
    return next(line for line in lines if line.separator in readings and _is_as_wide(line, readings[line.separator]))


def _by_usual_separator(lines: Sequence[Line]) -> Sequence[Line]:
    """Return the lines as a separator cuts them that most of them have, or else only the first line."""
    cut = Counter(line.separator for line in lines if len(line.cells) > 1)
    count = len({line.number for line in lines})
    return [line for line in lines if cut[line.separator] > count / 2] or lines[:1]


def _is_as_wide(line: Line, other: Line) -> bool:
    return width(line.cells) >= width(other.cells) and line.filled >= min(2, other.filled)


def width(cells: list[str]) -> int:
    """Count the cells up to the last filled one."""
    return max((number for number, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def column_names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{where}: two columns are called {repeated[0]!r}. Rename one.")
    return names
