"""Opens users' text files, in the encoding that the user names or chardet finds, and announces any but Unicode's."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from tuneproof.data.formats import limits
from tuneproof.errors import InputError

CHUNK = 2**20
FENCE = re.compile(r"\s*`{3,}[\w-]*\s*")
"""Matches the line above or below data that was copied from Markdown."""
CANDIDATES = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs", *(f"cp{page}" for page in range(1250, 1259))),
)
"""Unicode and Windows' code pages. Among all that chardet knows, ½ in cp1252 is ISO-8859-15's œ."""
SAMPLE_BLOCKS, BLOCK_BYTES = 32, 512
"""chardet 7.8 weighs only 16 KB, whatever its `max_bytes`. So it is shown the first blocks that are not plain ASCII.

With smaller blocks it takes a lone accent for Central European, and with larger ones a lone Russian line for Western.
"""
SAVE_AS_UTF8 = "save the file as UTF-8"
NAME_THE_ENCODING = f"name its encoding with `encoding = ...` or --encoding, or {SAVE_AS_UTF8}"


def known_encoding(name: str) -> str:
    """Return Python's usual name for an encoding that the user gives, or raise ValueError."""
    try:
        "text".encode(name)  # This also refuses codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise ValueError("Give the name of an encoding that Python knows, such as cp1251 or shift_jis") from None
    return codecs.lookup(name).name


def read_text(path: Path) -> str:
    """Read a pipeline file or a schema in one go, so that `path` may be a pipe."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    return _as_text(io.BytesIO(content), path, None, SAVE_AS_UTF8).read()


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield from lines_of(file, path)


@contextmanager
def open_text(path: Path, encoding: str | None = None, newline: str | None = None) -> Iterator[TextIO]:
    """Open a data file. Every kind of line ending reads as a line feed, unless `newline` is empty, as for `open`."""
    limits.check_file(path)
    try:
        with cast(BinaryIO, gzip.open(path)) if is_compressed(path) else path.open("rb") as file:
            yield _as_text(file, path, encoding, NAME_THE_ENCODING, newline)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:  # The check of its text unpacks all of it.
        raise InputError(f"{path}: it cannot be unpacked ({error}). Download or compress it again.") from None


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the file's lines. They are not cut at U+2028, which a JSON string may hold."""
    for number, line in enumerate(iter(partial(file.readline, limits.ROW_SIZE + 1), ""), start=1):
        if len(line) > limits.ROW_SIZE:
            raise limits.row_too_large(f"{path}, line {number}")
        yield line.lstrip("\ufeff")  # Files that were joined keep their byte-order marks.


def _as_text(file: BinaryIO, path: Path, encoding: str | None, remedy: str, newline: str | None = None) -> TextIO:
    blocks = iter(partial(file.read, BLOCK_BYTES), b"")
    sample = b"".join(islice((block for block in blocks if not block.isascii()), SAMPLE_BLOCKS))
    encoding = encoding or _detected(sample)
    _check_text(file, encoding, path, remedy)
    if not encoding.startswith("utf"):
        excerpt = re.search(r"[!-~]{0,20}[^\0-\x7f].{0,30}", sample.decode(encoding, "replace"))
        _announce(path.resolve(), encoding, excerpt[0].strip() if excerpt else "", remedy)
    return io.TextIOWrapper(file, encoding, newline=newline)


def _detected(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=CANDIDATES, compat_names=False)
    return found["encoding"] or "utf-8"  # It names none for bytes that are no text, which `_check_text` refuses.


@cache
def _announce(path: Path, encoding: str, excerpt: str, remedy: str) -> None:
    """No detector is always right, so the user is shown a few words. The cache keeps this to once for each file."""
    words = f", as in {excerpt!r}" if excerpt else ""
    print(f"note: {path} is read as {encoding}{words}. If that is wrong, {remedy}.", file=sys.stderr)


def _check_text(file: BinaryIO, encoding: str, path: Path, remedy: str) -> None:
    """Refuse a file that is not text in this encoding, before any of it is used. Leave it at its start."""
    file.seek(0)
    line = 1
    try:
        for text in codecs.iterdecode(iter(partial(file.read, CHUNK), b""), encoding):
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(f"{path}, line {line}: as {encoding}, it holds NUL bytes. Remove them, or {remedy}.")
            line += text.count("\n")
            if file.tell() > limits.FILE_BYTES:
                raise limits.unpacks_too_large(path)
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise InputError(f"{path}, line {line}: this is not valid {encoding} text. To mend that, {remedy}.") from None
    file.seek(0)
