"""Looks up a table's columns by name, and shows what they hold, for `ColumnFinder`."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from tuneproof.data.cells import cell, named
from tuneproof.data.formats.table import Row, Table
from tuneproof.errors import InputError, suggest

SAMPLE = 200
EMPTY: tuple[Any, ...] = (None, "", [], {})


class Header:
    """Each method's `key` is the setting that its errors tell the user to change. They call the table `source`."""

    def __init__(self, table: Table, source: str) -> None:
        if table.names is None:
            raise InputError(f"{source}: it has no rows. Add examples to it.")
        self.table, self.names, self.source = table, table.names, source

    def all_of(self, wanted: Iterable[str]) -> list[str]:
        """Return the columns and nested fields that have one of these names, in the order of the names."""
        return [
            found for name in wanted for found in named([name], self.names) or ([name] if self.is_nested(name) else [])
        ]

    def first_of(self, wanted: Iterable[str]) -> str | None:
        return next(iter(self.all_of(wanted)), None)

    def only(self, key: str, matches: list[str]) -> str | None:
        if len(matches) > 1:
            raise InputError(f"{self.source}: any of {matches} could be the {key}. Choose one with `{key} = ...`.")
        return matches[0] if matches else None

    def is_nested(self, name: str) -> bool:
        """Tell whether the dots in a name lead to a field, in the first rows that have its column filled."""
        column = name.partition(".")[0]
        if column == name or column not in self.names:
            return False
        return any(cell(row, name, ...) is not ... for row in self.rows_with(column))

    def find(self, key: str, name: str, but: str | None = None) -> str:
        """Return the column that the user means by `name`. The column `but` counts only if it is spelt exactly."""
        if name in self.names:
            return name
        if column := self.only(key, [match for match in named([name], self.names) if match != but]):
            return column
        if name.partition(".")[0] in self.names and any(cell(row, name, ...) is not ... for row in self._rows()):
            return name
        row = self.sample[0]
        nested = [f"{outer}.{inner}" for outer, value in row.items() if isinstance(value, dict) for inner in value]
        remedy = suggest(name, [*self.names, *nested][:200])
        raise InputError(f"{self.source}: there is no column {name!r} for the {key}. {remedy}")

    def rows_with(self, column: str) -> list[Row]:
        """Return some rows in which the column is filled, however far down they are."""
        rows = [row for row in self.sample if cell(row, column) not in EMPTY]
        if rows or len(self.sample) < SAMPLE:
            return rows
        return list(islice((row for row in self._rows() if cell(row, column) not in EMPTY), SAMPLE))

    def values(self, column: str) -> list[Any]:
        return [cell(row, column) for row in self.rows_with(column)]

    @cached_property
    def sample(self) -> list[Row]:
        return list(islice(self._rows(), SAMPLE))

    def _rows(self) -> Iterator[Row]:
        return (row for _, row in self.table.rows())
