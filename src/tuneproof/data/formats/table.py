"""Defines `Table`, which every source comes down to: rows that can be read again and again, never all in memory."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import Any, Self

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Each row comes with its place in the source, such as "line 12"."""


class Match(IntEnum):
    """How surely some cells are a header."""

    NONE = 0
    LIKELY = 1
    """One of them is a usual name for the prompt's column."""
    KNOWN = 2
    """Each of them is a usual name for a column."""
    NAMED = 3
    """They hold the columns that the user named."""


IsHeader = Callable[[list[str]], Match | bool]
"""A reader asks this whether some cells are the header. It is usually `ColumnFinder.is_header`."""


class TypedNumber(float):
    """A JSON number that prints as it was typed, so that the answer 18.50 does not become 18.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return "" if self.text == "NaN" else self.text  # Python writes NaN for a value that pandas lacks.


DECODER = json.JSONDecoder(parse_float=TypedNumber, parse_constant=TypedNumber)


@dataclass(frozen=True)
class Table:
    rows: Callable[[], Rows]
    is_ragged: bool = False
    """Rows may differ in their columns."""
    may_hold_bytes: bool = False
    is_spreadsheet: bool = False
    """Every cell is text, and the last row may be a total."""
    is_prepared: bool = False
    """The rows are those that the user's `prepare` function gave."""
    left_out: dict[str, str] = field(default_factory=dict, compare=False)
    """As rows are read, this collects the place of each that is no example, with the reason."""
    beside: set[str] = field(default_factory=set, compare=False)
    """As rows are read, this collects the keys of the texts that stand beside them in a JSON file, and are not read."""

    @cached_property
    def names(self) -> list[str] | None:
        """Return the names of the columns, or None if there are no rows."""
        names: Row = {}
        place = None
        for place, row in islice(self.rows(), None if self.is_ragged else 1):  # noqa: B007
            names.update(row)
        return None if place is None else list(names)
