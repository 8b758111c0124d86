"""Prints text that users wrote, safely for any terminal, spreadsheet and reader of JSON lines."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
"""JSON allows these characters bare, but some readers of lines cut at them."""
CONTROLS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}


def tolerate_any_locale() -> None:
    """A name that the terminal's encoding lacks is escaped, and is no reason to crash."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def harmless(text: str) -> str:
    """Escape the characters that would steer a terminal."""
    return text.translate(CONTROLS)


def inert(text: str) -> str:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def short_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def print_json_lines(values: Iterable[Any]) -> None:
    # Python's own escapes for what a terminal lacks are not JSON.
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    print_lines(json.dumps(value, ensure_ascii=not is_unicode).translate(LINE_BREAKS) for value in values)


def print_lines(lines: Iterable[str]) -> None:
    """Print until the reader, such as `head`, has had enough."""
    try:
        for line in lines:
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:
        # Or Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
