"""Reads JSON Lines, and JSON of any size one row at a time, for `open_table`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from tuneproof.data.formats import limits
from tuneproof.data.formats.table import DECODER, IsHeader, Row, Rows
from tuneproof.data.formats.text import CHUNK, FENCE, lines_of, open_text
from tuneproof.errors import InputError

SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
GAP = re.compile(r"(?:[\s\ufeff]+|`{3,}[\w-]*)*")
FLAT = {str, int, bool, type(None)}
LONGEST_TOKEN = 64
AS_LINES = "Correct the line. If objects take several lines each, name the file .json."
AS_ARRAY = "Write an array of objects."


def read_json(path: Path, is_header: IsHeader, encoding: str | None, beside: set[str], has_lines: bool) -> Rows:
    """Read an array of objects, an object that holds one such array, or one object after another.

    If its name says that the file `has_lines`, each holds an object. But many a file of that name holds one array.
    """
    with open_text(path, encoding) as file:
        has_lines = has_lines and _Cursor(file, path).peek() != "["
        file.seek(0)
        if has_lines:
            yield from _line_rows(file, path)
        else:
            wrapped = _wrapped_list(_Cursor(file, path), is_header)
            file.seek(0)
            yield from _document_rows(_Cursor(file, path), wrapped, beside)


def row_ends(path: Path, is_header: IsHeader, encoding: str | None, has_lines: bool) -> Iterator[int]:
    """Yield, for each row of `read_json`, how many characters the file has up to its end. CRLF counts as two."""
    with open_text(path, encoding, newline="") as file:
        wrapped = None if has_lines else _wrapped_list(_Cursor(file, path), is_header)
        file.seek(0)
        cursor = _Cursor(file, path)
        yield from (cursor.position for _ in _document_rows(cursor, wrapped, set()))


def _line_rows(file: TextIO, path: Path) -> Rows:
    for number, line in enumerate(lines_of(file, path), start=1):
        if row := _flat_row(line):
            yield f"line {number}", row
            continue
        try:
            row = DECODER.decode(line)
        except RecursionError:
            raise limits.too_deep(f"{path}, line {number}") from None
        except ValueError as error:
            if not line.strip() or FENCE.fullmatch(line):
                continue
            raise _invalid(f"{path}, line {number}", getattr(error, "msg", error), AS_LINES) from None
        yield f"line {number}", _checked(row, line, path, f"line {number}", AS_LINES)


def _flat_row(line: str) -> Row | None:
    """Return the row, if it is flat. This parser is several times faster, but cannot keep a fraction as typed."""
    try:
        row = from_json(line, cache_strings="keys")
    except ValueError:
        return None
    return row if type(row) is dict and FLAT.issuperset(map(type, row.values())) else None


def _document_rows(cursor: "_Cursor", wrapped: str | None, beside: set[str]) -> Rows:
    if wrapped is not None:
        for key in cursor.keys():  # noqa: SIM118
            if key == wrapped:
                yield from cursor.rows()
            elif isinstance(cursor.value()[0], str):
                beside.add(key)
    elif cursor.peek() == "[":
        yield from cursor.rows()
        if cursor.peek():
            raise cursor.invalid("there is more after the array")
    while cursor.peek():
        yield cursor.row(f"line {cursor.line}")


def _wrapped_list(cursor: "_Cursor", is_header: IsHeader) -> str | None:
    """Return the key under which the rows stand, if the file is one object that is not itself a row."""
    if cursor.peek() != "{":
        return None
    holds_rows = {}
    for key in cursor.keys():  # noqa: SIM118
        if cursor.peek() == "[":
            # A set, not `any`, because the cursor must pass every item.
            holds_rows[key] = True in {_may_be_row(cursor.value()[0]) for _ in cursor.items("[", "]")}
        else:
            holds_rows[key] = cursor.value()[0] == []
    lists = [key for key, is_list in holds_rows.items() if is_list]
    # Keys are judged one by one, because a `document` and its `summary` may describe the list of rows beside them.
    is_row = any(is_header([key]) for key in holds_rows if key not in ("conversations", "conversation"))
    if cursor.peek() or not lists or (is_row and lists != ["data"]):
        return None
    if len(lists) > 1:
        raise InputError(f"{cursor.path}: any of {lists} could hold the rows. Save each list as a file of its own.")
    return lists[0]


def _may_be_row(item: Any) -> bool:
    is_turn = isinstance(item, dict) and (item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"})
    return isinstance(item, dict) and not is_turn


def _invalid(where: str, cause: object, remedy: str) -> InputError:
    return InputError(f"{where}: not valid JSON ({cause}). {remedy}")


def _checked(row: Any, text: str, path: Path, place: str, remedy: str) -> Row:
    if not isinstance(row, dict):
        raise InputError(f"{path}, {place}: not a JSON object. {remedy}")
    if text.count("{") + text.count("[") > limits.DEPTH and limits.is_too_deep(row):
        raise limits.too_deep(f"{path}, {place}")
    if "\\u" in text and SURROGATE.search(text):
        try:
            json.dumps(row, ensure_ascii=False).encode()  # Half of a surrogate pair parses, but cannot be stored.
        except ValueError as error:
            raise _invalid(f"{path}, {place}", error, remedy) from None
    return row


class _Cursor:
    """Steps over the outer brackets of a file, and leaves each value within them to the json module."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self.path = file, path
        self._text, self._offset, self._forgotten = "", 0, 0
        self.line = 1

    @property
    def position(self) -> int:
        """How many characters it has taken."""
        return self._forgotten + self._offset

    def invalid(self, cause: object) -> InputError:
        return _invalid(f"{self.path}, line {self.line}", cause, AS_ARRAY)

    def peek(self) -> str:
        """Return the next character that counts, without taking it. It is empty at the end of the file."""
        while True:
            gap = GAP.match(self._text, self._offset)
            self._move(gap.end() if gap else self._offset)
            if len(self._text) - self._offset > LONGEST_TOKEN or not self._read_more():
                return self._text[self._offset : self._offset + 1]

    def value(self) -> tuple[Any, str]:
        """Take the next value, and return it with its text."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < LONGEST_TOKEN
                if len(self._text) - self._offset > limits.ROW_SIZE and is_cut:
                    raise limits.row_too_large(f"{self.path}, line {self.line}") from None
                if is_cut and self._read_more():
                    continue
                self._move(error.pos)
                raise self.invalid(error.msg) from None
            except RecursionError:
                raise limits.too_deep(f"{self.path}, line {self.line}") from None
            except ValueError as error:
                raise self.invalid(error) from None
            if len(text := self._text[self._offset : end]) > limits.ROW_SIZE:
                raise limits.row_too_large(f"{self.path}, line {self.line}")
            self._move(end)
            return value, text

    def row(self, place: str) -> tuple[str, Row]:
        return place, _checked(*self.value(), self.path, place, AS_ARRAY)

    def rows(self) -> Rows:
        for number, _ in enumerate(self.items("[", "]"), start=1):
            yield self.row(f"item {number} (line {self.line})")

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Pause before each item between the brackets. The caller must take that item."""
        self._expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._expect(closing)

    def keys(self) -> Iterator[str]:
        for _ in self.items("{", "}"):
            key = str(self.value()[0])
            self._expect(":")
            yield key

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.invalid(f"Expecting {mark!r}")
        self._offset += 1

    def _move(self, offset: int) -> None:
        self.line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        if more := self._file.read(max(CHUNK, len(self._text) - self._offset)):
            self._text, self._offset, self._forgotten = self._text[self._offset :] + more, 0, self.position
        return bool(more)
