"""Finds the values in a row by name, turns them into text, and fills templates with them."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tuneproof.data.formats import limits
from tuneproof.data.formats.table import Row
from tuneproof.errors import InputError

TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
PYTHON_OBJECTS = re.compile(r"\s*(?:\[\s*)?\{'")
NUMPY_MARKS = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=\})(\s+)(?=\{)|array(?=\()|,\s*dtype=\w+""")
"""Matches a quoted text, which must stay as it is, a gap between objects, or numpy's words around a list."""
LONGEST_PYTHON_TEXT = 1_000_000


class BadRow(Exception):
    """What is wrong with a row, and the remedy. Whoever catches it adds the file and the place."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column

    def located(self, source: str, place: str) -> InputError:
        column = f", column {self.column!r}" if self.column else ""
        return InputError(f"{source}, {place}{column}: {self}")


def cell(row: Row, name: str, default: Any = None) -> Any:
    """Return the value in the column of that name, else the nested field or list item that its dots lead to."""
    if name in row or "." not in name:
        return row.get(name, default)
    value: Any = row
    for step in name.split("."):
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return default
    return value


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bool | list | dict | bytes):
        try:
            return json.dumps(value, ensure_ascii=False)
        except TypeError:
            raise BadRow("binary data stands where text is needed. For images, set `images = true`.") from None
    return "" if value is None else str(value).strip()


def unpacked(value: Any) -> Any:
    """Return the list or object in a cell that holds it as JSON text. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False).encode()  # Half of a surrogate pair parses, but cannot be stored.
    except (ValueError, RecursionError):
        return value
    return value if limits.is_too_deep(parsed) else parsed


def unpacked_python(value: Any) -> Any:
    """Return what a cell holds as JSON text, or as the text that pandas writes for an object or a list of objects.

    A list that came from Arrow is in numpy's form: `[{...} {...}]`, or within an object `array([...], dtype=object)`.
    """
    if not (isinstance(value, str) and PYTHON_OBJECTS.match(value) and len(value) <= LONGEST_PYTHON_TEXT):
        return unpacked(value)
    literal = NUMPY_MARKS.sub(lambda mark: "," if mark[2] else mark[1] or "", value.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = unpacked(json.dumps(ast.literal_eval(literal)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return value if isinstance(parsed, str) else parsed


def template_fields(template: str) -> list[str]:
    """Return the names that a template uses. Raise ValueError for a brace without its partner."""
    parts = list(TEMPLATE_PART.finditer(template))
    if any(part[0] in ("{", "}") for part in parts):
        raise ValueError("a brace is unmatched or empty. Write a column as {name}, and a brace itself as {{ or }}")
    return list(dict.fromkeys(part[1] for part in parts if part[1]))


def fill(template: str, texts: Mapping[str, str]) -> str:
    """Fill the template in one sweep, so that braces within a cell stay as they are."""
    return TEMPLATE_PART.sub(lambda part: texts[part[1]] if part[1] else part[0][0], template).strip()


def named(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return those of `names` that are wanted, in any letter case."""
    folded = {name.strip().casefold() for name in wanted}
    return [name for name in names if name.strip().casefold() in folded]
