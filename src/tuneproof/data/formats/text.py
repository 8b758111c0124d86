"""Opens users' text files: UTF-8, any Unicode form with a byte-order mark, or the Windows-1252 of spreadsheets."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from tuneproof.data.formats import limits
from tuneproof.errors import InputError

CHUNK = 2**20
FENCE = re.compile(r"\s*`{3,}[\w-]*\s*")
"""This matches the line above or below data that was copied from Markdown."""
BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def read_text(path: Path) -> str:
    """Read the whole file in one go, so that `path` may be a pipe."""
    try:
        chunks = [path.read_bytes(), b""]
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    encoding = _encoding(iter(chunks))
    _check_text(iter(chunks), encoding, path)
    return chunks[0].decode(encoding).replace("\r\n", "\n").replace("\r", "\n")


def open_text(path: Path) -> TextIO:
    """Open the file in its encoding. Every kind of line ending reads as a line feed."""
    limits.check_file(path)
    encoding = _encoding(_chunks(path))
    _check_text(_chunks(path), encoding, path)
    return path.open(encoding=encoding)


def read_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines. They are not cut at U+2028, which a JSON string may hold."""
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, limits.ROW_SIZE + 1), ""), start=1):
            if len(line) > limits.ROW_SIZE:
                raise limits.row_too_large(f"{path}, line {number}")
            yield line


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK), b"")
    yield b""


def _encoding(chunks: Iterator[bytes]) -> str:
    start = next(chunks)
    if marked := next((name for mark, name in BYTE_ORDER_MARKS if start.startswith(mark)), None):
        return marked
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    is_ascii = True
    for chunk in chain([start], chunks):
        # A file with even one well-formed multi-byte character is damaged UTF-8, not Windows-1252.
        if not decoder.decode(chunk).isascii() or b"\0" in chunk:
            return "utf-8"
        is_ascii = is_ascii and chunk.isascii()
    return "utf-8" if is_ascii else "cp1252"


def _check_text(chunks: Iterator[bytes], encoding: str, path: Path) -> None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for chunk in chunks:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            message = f"{path}, line {line}: this is not valid {encoding} text. Save the file as UTF-8."
            raise InputError(message) from None
        if "\0" in text:
            raise InputError(f"{path}: it holds NUL bytes, so it is not plain text. Save the file as UTF-8.")
        line += text.count("\n")
