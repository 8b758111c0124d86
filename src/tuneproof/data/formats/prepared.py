"""Defines the file of the rows that a user's `prepare` function gave. Planning writes it, and `open_source` reads it.

Each line has a row's place in the user's own source, and then the row or the reason for which it is left out:

    ["line 2", {"prompt": "2 + 2?", "answer": 4}]
    ["line 3", "because `prepare` gave None"]

The child process that runs the function imports this too, so it needs only the standard library.
"""

import base64
import datetime as dt
import json
from collections.abc import Mapping
from decimal import Decimal
from json.encoder import encode_basestring
from pathlib import Path
from typing import Any

from tuneproof.data.formats.table import DECODER, Rows, Table, TypedNumber


def read_prepared(path: Path) -> Table:
    left_out: dict[str, str] = {}

    def rows() -> Rows:
        with path.open(encoding="utf-8", newline="\n") as lines:
            for place, row in map(DECODER.decode, lines):
                if isinstance(row, dict):
                    yield place, row
                else:
                    left_out[place] = row

    return Table(rows, is_ragged=True, is_prepared=True, left_out=left_out)


def as_json(value: Any) -> str:
    """Return a value as JSON. Unlike `json.dumps`, this keeps 18.50 as it was typed, and takes images and numpy."""
    match value:
        case str():
            return encode_basestring(value)
        case TypedNumber():
            return value.text
        case None | int() | float():
            return json.dumps(value)
        case Mapping():
            return "{" + ",".join(f"{encode_basestring(str(key))}:{as_json(item)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ",".join(map(as_json, value)) + "]"
        case bytes():
            return f'"data:;base64,{base64.b64encode(value).decode()}"'
        case Decimal() | Path() | dt.date() | dt.time():
            return encode_basestring(str(value))
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    raise TypeError(f"its row holds a {type(value).__name__}. Use texts, numbers, lists and dicts")
