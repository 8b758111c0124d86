"""Writes the `prepare` function that ends a message about a shape which is not known."""

import json
from collections.abc import Mapping


def lookup(column: str) -> str:
    """Return the Python for a column of `row`, or for the nested field that its dots lead to."""
    steps = [step if step.isdecimal() else json.dumps(step, ensure_ascii=False) for step in column.split(".")]
    return "row" + "".join(f"[{step}]" for step in steps)


def sketch(fields: Mapping[str, str], first: str = "", only_if: str = "", opening: str = "Say") -> str:
    """Return the advice, and a function that runs `first` and returns `fields`. Like any error, it takes one line.

    >>> sketch({"prompt": lookup("body")}).partition(": ")[2]
    'def shape(row): return {"prompt": row["body"]}'
    """
    result = "{" + ", ".join(f'"{name}": {value}' for name, value in fields.items()) + "}"
    if only_if:
        result = f"{result} if {only_if} else None"
    body = "; ".join(filter(None, [first, f"return {result}"]))
    return f'{opening} what a row means with `prepare = "rows.py:shape"`, and in rows.py: def shape(row): {body}'


ANY_SHAPE = sketch({"prompt": "...", "answer": "..."}, opening="Or say")
