"""The `json` grader: finds the JSON in a completion, and compares it by value."""

import json
import re
from decimal import Decimal
from typing import Any

OPENING = re.compile(r"[{\[]")
DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=int)  # `int` refuses NaN.


def same_json(completion: str, answer: str) -> float:
    """Key order and spacing do not count. Several documents are right only as the items of a list that is."""
    given, gold = documents(completion), documents(answer)
    if not given or len(gold) != 1:
        return 0.0
    return float(all(_equal(one, gold[0]) for one in given) or (len(given) > 1 and _equal(given, gold[0])))


def documents(text: str) -> list[Any]:
    """The text as one JSON value, or else the objects and arrays that stand in it."""
    try:
        return [DECODER.decode(text.strip())]
    except (ValueError, ArithmeticError, RecursionError):
        found, at = [], 0
    while opening := OPENING.search(text, at):
        try:
            value, at = DECODER.raw_decode(text, opening.start())
            found.append(value)
        except json.JSONDecodeError as error:
            at = max(error.pos, opening.end())  # What stands inside a broken document is no answer.
        except (ValueError, ArithmeticError, RecursionError):
            return []
    return found


def _equal(first: Any, second: Any) -> bool:
    """Unlike `==`, it tells true from 1."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second)
