"""Finds the values in a row by name, turns them into text, and fills templates, for readers and prompted runs."""

import json
import re
from collections.abc import Iterable, Mapping
from string import ascii_uppercase
from typing import Any

from tuneproof.errors import InputError

LETTERS = ascii_uppercase
CHOICES = "choices"
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


class BadRow(Exception):
    """What is wrong with a row, and the remedy. Whoever catches it adds the file and the place."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column

    def located(self, source: str, place: str) -> InputError:
        column = f", column {self.column!r}" if self.column else ""
        return InputError(f"{source}, {place}{column}: {self}")


def cell(row: dict[str, Any], name: str, default: Any = None) -> Any:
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


def listing(options: Iterable[str]) -> str:
    """Return the options of a multiple-choice question as a prompt shows them."""
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False))
