"""Copies a data file with one more column, for `predict`.

The readers tidy what they read: they drop titles and unnamed columns, and turn each cell into text. So the copy is made
from the file itself, and a text file keeps every character that it has.
"""

import gzip
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from tuneproof.data.formats.delimited import DelimitedFile
from tuneproof.data.formats.files import ARROW_FILES, DELIMITED, JSON_LINES, WORKBOOKS, open_table, suffix_of
from tuneproof.data.formats.json_files import row_ends
from tuneproof.data.formats.table import IsHeader, Table
from tuneproof.data.formats.text import CHUNK, FENCE, is_compressed, open_text
from tuneproof.data.formats.workbook import header_of
from tuneproof.streams import LINE_BREAKS, inert

NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?")
"""A spreadsheet runs nothing in "-5", and an apostrophe would spoil it for every other reader."""
NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n]|^\s|\s$')
ROWS_PER_GROUP = 8192
Texts = Iterable[str | None]
"""The new column's cell in each of the table's rows. None leaves it empty."""


class UserFile(NamedTuple):
    """A data file, with what `open_table` needs to read it."""

    path: Path
    is_header: IsHeader
    sheet: str | None = None
    encoding: str | None = None

    def table(self) -> Table:
        return open_table(*self)


def copy_with_column(source: UserFile, destination: Path, name: str, texts: Texts) -> None:
    """Write the copy in the source's format. A text file is compressed if the name of `destination` says so."""
    suffix = suffix_of(source.path)
    if suffix in WORKBOOKS:
        _copy_workbook(source, destination, name, texts)
    elif suffix in ARROW_FILES:
        _copy_arrow(source.path, destination, name, texts)
    else:
        with open_text(source.path, source.encoding, newline="") as original:
            # A code page may lack a character of the new column. Excel knows UTF-8 only by its byte-order mark.
            unicode = "utf-8-sig" if suffix in DELIMITED else "utf-8"
            encoding = original.encoding if original.encoding.startswith("utf") else unicode
            opener = gzip.open if is_compressed(destination) else open
            with opener(destination, "wt", encoding=encoding, newline="") as copy:
                copy.writelines((_delimited if suffix in DELIMITED else _json)(source, original, name, texts))


def _numbered(source: UserFile, texts: Texts) -> Iterator[tuple[int, str | None]]:
    """Yield each text after the number of its row's line, in which a place in a spreadsheet ends."""
    for (place, _), text in zip(source.table().rows(), texts, strict=True):
        yield int(place.rpartition(" ")[2]), text


def _delimited(source: UserFile, original: TextIO, name: str, texts: Texts) -> Iterator[str]:
    file = DelimitedFile(source.path, source.is_header, source.encoding)
    rows = _numbered(source, texts)
    row, header = next(rows, None), next(file.records())
    width = max(len(record.cells) for record in file.records())
    yield from islice(original, header.lines.start - 1)
    for lines, cells in file.records():
        whole = "".join(islice(original, len(lines)))
        text = name if cells == header.cells else None
        if row and row[0] == lines.start:
            text, row = row[1], next(rows, None)
        elif not cells or FENCE.fullmatch(whole):
            yield whole
            continue
        body = whole.rstrip("\r\n")
        ending, text = whole[len(body) :], text or ""
        if not file.has_quoting:  # The new cell may need quotes, and then those in the others need theirs.
            body = file.separator.join(_quoted(cell) if '"' in cell else cell for cell in cells)
        cell = text if NUMBER.fullmatch(text) else inert(text)
        padding = file.separator * (width - len(cells) + 1)
        yield body + padding + (_quoted(cell) if NEEDS_QUOTES.search(cell) else cell) + ending


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _json(source: UserFile, original: TextIO, name: str, texts: Texts) -> Iterator[str]:
    ends, start = row_ends(source.path, source.is_header, source.encoding, suffix_of(source.path) in JSON_LINES), 0
    for end, text in zip(ends, texts, strict=True):
        opened = original.read(end - start).removesuffix("}")
        body, start = opened.rstrip(), end
        field = json.dumps({name: text}, ensure_ascii=False).translate(LINE_BREAKS)[1:-1]
        yield body + ("" if body.endswith("{") else ", ") + field + opened[len(body) :] + "}"
    while rest := original.read(CHUNK):
        yield rest


def _copy_arrow(path: Path, destination: Path, name: str, texts: Texts) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    field, waiting, is_stream = pa.field(name, pa.string()), iter(texts), path.suffix == ".arrow"
    with pa.ipc.open_stream(str(path)) if is_stream else pq.ParquetFile(path, pre_buffer=False) as file:
        schema = (file.schema if is_stream else file.schema_arrow).append(field)
        with (pa.ipc.new_stream if is_stream else pq.ParquetWriter)(str(destination), schema) as copy:
            for batch in file if is_stream else file.iter_batches(ROWS_PER_GROUP):
                copy.write_batch(batch.append_column(field, pa.array(islice(waiting, len(batch)), field.type)))


def _copy_workbook(source: UserFile, destination: Path, name: str, texts: Texts) -> None:
    """openpyxl 3.1 can change a workbook only in memory, and saves a formula without its result."""
    from openpyxl import load_workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    title, header = header_of(source.path, source.is_header, source.sheet)
    book = load_workbook(source.path, rich_text=True, keep_vba=suffix_of(source.path) == ".xlsm")
    page = book[title]
    filled = (cell.column for cells in page.iter_rows(header) for cell in cells if cell.value is not None)
    merged = (area.max_col for area in page.merged_cells.ranges if area.max_row >= header)
    column = max(max(filled), max(merged, default=0)) + 1
    for number, text in [(header, name), *_numbered(source, texts)]:
        if text:
            cell = page.cell(number, column, ILLEGAL_CHARACTERS_RE.sub(lambda sign: f"_x{ord(sign[0]):04X}_", text))
            # openpyxl takes "=1+1" for a formula, and so would Excel once the cell is edited.
            cell.data_type, cell.quotePrefix = "s", True
    book.save(destination)
