"""The values in a row: finding them by name, as text, and in templates."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tuneproof.data.formats import limits
from tuneproof.data.formats.table import Row

TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


class BadRow(Exception):
    """What is wrong with a row, and the remedy. Whoever catches it knows the file and the place."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column

    def at(self, source: str, place: str) -> str:
        return f"{source}, {place}{f', column {self.column!r}' if self.column else ''}: {self}"


def cell(row: Row, name: str, default: Any = None) -> Any:
    """The column of that name, else the nested field or list item that its dots lead to."""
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
    """The list or object in a cell that holds it as JSON text. Anything else stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        found = json.loads(value)
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return value
    return value if limits.is_too_deep(found) else found


def template_fields(template: str) -> list[str]:
    """Raises ValueError for a brace without its partner."""
    parts = list(TEMPLATE_PART.finditer(template))
    if any(part[0] in ("{", "}") for part in parts):
        raise ValueError("a brace is unmatched or empty. Write a column as {name}, and a brace itself as {{ or }}")
    return list(dict.fromkeys(part[1] for part in parts if part[1]))


def fill(template: str, texts: Mapping[str, str]) -> str:
    """In one sweep, so that braces within a cell stay as they are."""
    return TEMPLATE_PART.sub(lambda part: texts[part[1]] if part[1] else part[0][0], template).strip()


def named(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """Those of `names` that are wanted, in any letter case."""
    folded = {name.strip().casefold() for name in wanted}
    return [name for name in names if name.strip().casefold() in folded]
