"""Defines the conditions of a task's `filter`, by which `ColumnLayout` keeps only some rows."""

import math
from typing import Any

from tuneproof.data.cells import BadRow, as_text
from tuneproof.data.columns import Condition
from tuneproof.errors import suggest

KEYS = ("not", "min", "max")


def condition_of(given: Any) -> Condition:
    """Read a value, a list of values, or a table with any of KEYS. Raise ValueError for anything else."""
    if not isinstance(given, dict):
        return Condition(one_of=_texts(given))
    unknown = sorted(given.keys() - KEYS)
    if unknown or not given:
        key = unknown[0] if unknown else ""
        raise ValueError(f"unknown condition {key!r}. {suggest(key, KEYS)} Put a name with dots in quotes")
    bounds = {key: given[key] for key in ("min", "max") if key in given}
    if not all(type(bound) in (int, float) and math.isfinite(bound) for bound in bounds.values()):
        raise ValueError("`min` and `max` take a number")
    return Condition(none_of=_texts(given["not"]) if "not" in given else (), **bounds)


def holds(condition: Condition, value: Any, column: str) -> bool:
    text = as_text(value)
    if text in condition.none_of or (condition.one_of is not None and text not in condition.one_of):
        return False
    if condition.min is None and condition.max is None:
        return True
    try:
        number = float(text or "nan")
    except ValueError:
        remedy = "Correct it, or leave it out with `not`."
        raise BadRow(f"`filter` needs a number, but this is {text[:60]!r}. {remedy}", column) from None
    return (condition.min is None or number >= condition.min) and (condition.max is None or number <= condition.max)


def truth(value: Any) -> bool | None:
    """Return the truth value in a cell, as JSON, pandas or a spreadsheet spells it, or None if it holds none."""
    return {"true": True, "false": False}.get(str(value).strip().lower())


def _texts(given: Any) -> tuple[str, ...]:
    values = given if isinstance(given, list) else [given]
    if not values or any(isinstance(value, list | dict) for value in values):
        raise ValueError("a condition takes a value or a list of one or more values")
    # JSON, pandas and spreadsheets each spell a truth value in their own way.
    truths = [form for value in values if isinstance(value, bool) for form in (str(value), str(value).upper())]
    return tuple(sorted({*map(as_text, values), *truths}))
