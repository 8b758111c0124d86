"""Reads CSV and TSV, as people really save them, for `open_table`."""

import csv
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.data.formats import limits
from tuneproof.data.formats.headers import Line, column_names, find_header, width
from tuneproof.data.formats.table import IsHeader, Rows
from tuneproof.data.formats.text import FENCE, read_lines
from tuneproof.errors import InputError

SEPARATORS = ",;\t|"
TITLE_LINES = 10
ESCAPED_CELL = re.compile(r'(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)')
"""Only a program that quotes its cells writes one like "a ""b"" c"."""


class Record(NamedTuple):
    """The header, a row, or a line that is neither, such as a blank one."""

    lines: range
    """The numbers of its lines, from 1."""
    cells: list[str]


class DelimitedFile:
    """A file of separated cells. Its header, separator and quoting are found once, however often it is read."""

    def __init__(self, path: Path, is_header: IsHeader, encoding: str | None) -> None:
        self._path, self._is_header, self._encoding = path, is_header, encoding

    def rows(self) -> Rows:
        csv.field_size_limit(limits.ROW_SIZE)
        path, start, separator = self._path, self._header.number, self._header.separator
        reader = self._reader(self.has_quoting)
        place = f"line {start}"
        try:
            header = column_names(next(reader, []), f"{path}, {place}")
            header = header[: width(header)]
            place = f"line {start + reader.line_num}"
            for cells in reader:
                # Most rows are full, and start unlike a blank row, a repeated header or a fence.
                is_usual = len(cells) == len(header) > 1 and cells[0].strip() not in ("", header[0])
                if is_usual or _is_data(cells, header, f"{path}, {place}", separator):
                    row = dict(zip(header, cells if is_usual else cells + [""] * len(header), strict=False))
                    row.pop("", None)
                    yield place, row
                place = f"line {start + reader.line_num}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.row_too_large(f"{path}, {place}") from None
            raise InputError(f'{path}, {place}: broken quoting ({error}). Close the quote; write " as "".') from None

    @property
    def separator(self) -> str:
        return self._header.separator

    def records(self) -> Iterator[Record]:
        """Yield all that the file holds from its header on. It must have passed `rows`."""
        reader, start = self._reader(self.has_quoting), self._header.number
        for cells in reader:
            yield Record(range(start, end := self._header.number + reader.line_num), cells)
            start = end

    def _reader(self, has_quoting: bool) -> Any:
        return csv.reader(
            self._lines(),
            delimiter=self._header.separator,
            skipinitialspace=self._is_spaced,
            quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
            strict=True,
        )

    def _lines(self) -> Iterator[str]:
        return islice(read_lines(self._path, self._encoding), self._header.number - 1, None)

    @cached_property
    def _top(self) -> list[str]:
        return list(islice(read_lines(self._path, self._encoding), TITLE_LINES)) or [""]

    @cached_property
    def _header(self) -> Line:
        # A header of one column shows no separator, so the file's name decides.
        separators = "\t,;|" if self._path.name.lower().endswith((".tsv", ".tsv.gz")) else SEPARATORS
        lines = [
            Line(number, next(csv.reader([text], delimiter=separator, skipinitialspace=True)), separator)
            for number, text in enumerate(self._top, start=1)
            if text.strip(f"{SEPARATORS} \n")
            for separator in sorted(separators, key=text.count, reverse=True)
        ]
        return find_header(lines, self._is_header) or Line(1, [], ",")

    @cached_property
    def _is_spaced(self) -> bool:
        """Tell whether the file is typed with a space after each separator. A quote after that space opens a cell."""
        header, separator = self._top[self._header.number - 1], self._header.separator
        has_spaces = header.count(separator) == header.count(f"{separator} ") > 0
        return has_spaces and any(f'{separator} "' in line for line in self._lines())

    @cached_property
    def has_quoting(self) -> bool:
        """Tell whether a quote at the start of a cell opens it.

        Many programs write TSV with no quoting. In such a file, each line is one row, and a quote is text.
        """
        tabs = self._top[self._header.number - 1].count("\t")
        if self._header.separator != "\t" or not tabs:
            return True
        reader = self._reader(has_quoting=True)
        try:
            merged = next((cells for cells in reader if _holds_rows(cells, tabs)), None)
            if merged is None:
                return True
        except csv.Error:
            merged = None
        if all(line.count("\t") == tabs and not ESCAPED_CELL.search(line) for line in self._lines() if line.strip()):
            return False
        if merged:
            number = self._header.number + reader.line_num - 1 - "".join(merged).count("\n")
            raise InputError(
                f"{self._path}, line {number}: a quoted cell holds lines that could be rows of their own. If they "
                "are, give every line as many tabs as the header. Otherwise save the data as JSON Lines or CSV."
            )
        return True


def _holds_rows(cells: list[str], tabs: int) -> bool:
    """Tell whether a row was read from several lines that each look like a row. Indented code does not."""
    text = "\t".join(cells)
    return "\n" in text and "\n\t" not in text and all(line.count("\t") == tabs for line in text.split("\n") if line)


def _is_data(cells: list[str], header: list[str], where: str, separator: str) -> bool:
    """Tell a row from a blank line, a repeated header or a Markdown fence. Refuse one with too many cells."""
    bare = [cell.strip() for cell in cells]
    if any(bare[len(header) :]):
        raise InputError(
            f"{where}: {width(cells)} cells under {len(header)} column names. "
            f"Put double quotes around cells that hold {separator!r}, or give the further column a name."
        )
    return any(bare) and bare[: len(header)] != header and not (len(cells) == 1 and FENCE.fullmatch(cells[0]))
