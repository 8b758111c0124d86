"""Reads data files, as people really save them, into rows."""

import codecs
import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from tuneproof.errors import InputError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Each row with its place in the source."""
IsHeader = Callable[[list[str]], bool]

SEPARATORS = ",;\t|"
TITLE_LINES = 10
BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


class TypedNumber(float):
    """A JSON number that prints as it was typed, so that the answer 18.50 does not become 18.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def read_text(path: Path) -> str:
    """UTF-8, any Unicode form with a byte-order mark, or the Windows-1252 that spreadsheets save."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    encoding = next((name for mark, name in BYTE_ORDER_MARKS if data.startswith(mark)), None)
    # A file with even one well-formed multi-byte character is damaged UTF-8, not Windows-1252.
    encoding = encoding or ("cp1252" if data.decode("utf-8", "ignore").isascii() else "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not valid {encoding} text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: it holds NUL bytes, so it is not plain text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_lines(path: Path, is_header: IsHeader) -> Rows:
    # Not `splitlines`, which also cuts at the U+2028 that a JSON string may hold.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line, parse_float=TypedNumber)
            json.dumps(row, ensure_ascii=False).encode()  # Half of a surrogate pair parses, but cannot be stored.
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{path}, line {number}: not valid JSON ({cause}). Write one object a line.") from None
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: not a JSON object. Write one object a line.")
        yield f"line {number}", row


def read_csv(path: Path, is_header: IsHeader) -> Rows:
    lines = io.StringIO(read_text(path)).readlines()
    csv.field_size_limit(2**31 - 1)
    start, separator = _find_header(lines, is_header)
    reader = csv.reader(lines[start:], delimiter=separator, strict=True)
    place = f"line {start + 1}"
    header: list[str] | None = None
    try:
        for cells in reader:
            if header is None:
                header = _column_names(cells, f"{path}, {place}")
            elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise InputError(
                        f"{path}, {place}: {len(cells)} cells under {len(header)} column names. "
                        f"Put double quotes around cells that hold {separator!r}."
                    )
                cells += [""] * (len(header) - len(cells))
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            place = f"line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f'{path}, {place}: broken quoting ({error}). Close the quote; write " as "".') from None


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """The header's index and separator: the first line that names the wanted columns, else the first with text."""
    candidates = [
        (index, separator, next(csv.reader([line], delimiter=separator)))
        for index, line in enumerate(lines[:TITLE_LINES])
        if line.strip()
        for separator in sorted(SEPARATORS, key=line.count, reverse=True)
    ]
    headers = [candidate for candidate in candidates if is_header(candidate[2])]
    # A title such as "Question" names a column too, but alone.
    best = [header for header in headers if len(header[2]) > 1] or headers or candidates
    return best[0][:2] if best else (0, ",")


def _column_names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{where}: two columns are called {repeated[0]!r}. Rename one.")
    return names


READERS: dict[str, Callable[[Path, IsHeader], Rows]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
}


def read_rows(path: Path, is_header: IsHeader) -> Rows:
    if reader := READERS.get(path.suffix.lower()):
        return reader(path, is_header)
    raise InputError(f"{path}: unknown kind of data file. Save it as one of: {', '.join(READERS)}.")
