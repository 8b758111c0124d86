"""Implements the `json` grader, which finds the JSON in a completion and compares it by value."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

OPENING = re.compile(r"[{\[]")
DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=int)  # `int` refuses NaN.


def same_json(completion: str, answer: str) -> float:
    """Score 1 for the answer's value, whatever the key order and spacing. Several documents count as one list."""
    given, gold = documents(completion), documents(answer)
    if not given or len(gold) != 1:
        return 0.0
    return float(all(_equal(value, gold[0]) for value in given) or (len(given) > 1 and _equal(given, gold[0])))


def documents(text: str) -> list[Any]:
    """Return the text as one JSON value, or else the objects and arrays that stand in it."""
    with suppress(ValueError, ArithmeticError, RecursionError):
        return [DECODER.decode(text.strip())]
    values = []
    offset = 0
    while opening := OPENING.search(text, offset):
        try:
            value, offset = DECODER.raw_decode(text, opening.start())
            values.append(value)
        except json.JSONDecodeError as error:
            offset = max(error.pos, opening.end())  # What stands inside a broken document is no answer.
        except (ValueError, ArithmeticError, RecursionError):
            return []
    return values


def _equal(first: Any, second: Any) -> bool:
    """Compare two JSON values. Unlike `==`, this tells true from 1."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second)
