"""Implements the `json` and `json_fields` graders, which find the JSON in a completion and compare it by value."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.grader import Grader, composed, on_text
from tuneproof.tasks.graders.overlap import f_measure

OPENING = re.compile(r"[{\[]")
DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=int)  # `int` refuses NaN.


def same_json(completion: str, answer: str) -> float:
    """Score 1 for the answer's value, whatever the key order and spacing. Several documents count as one list."""
    return float(same_fields(completion, answer) == 1)


def same_fields(completion: str, answer: str) -> float:
    """Return the F1 over fields, each a path with its value. Unlike `==`, this tells true from 1."""
    given, gold = documents(completion), documents(answer)
    if not given or len(gold) != 1:
        return 0.0
    readings = [given] if len(given) > 1 else []  # Several documents count as one list, and so cannot hedge.
    if all(set(fields(value)) == set(fields(given[0])) for value in given[1:]):
        readings.append(given[0])
    return max(f_measure(fields(reading), fields(gold[0])) for reading in readings)


def fields(document: Any) -> Iterator[tuple[Any, ...]]:
    """Yield each innermost value with its type and its path of keys and list positions. {} and [] are values too."""
    waiting: list[tuple[tuple[str | int, ...], Any]] = [((), document)]
    while waiting:
        path, value = waiting.pop()
        if not isinstance(value, dict | list):
            yield path, type(value), value
        elif not value:
            yield path, type(value), None
        else:
            children = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [((*path, key), child) for key, child in children]


def documents(text: str) -> list[Any]:
    """Return the text as one JSON value, or else the objects and arrays that stand in it."""
    with suppress(ValueError, ArithmeticError, RecursionError):
        return [_composed(DECODER.decode(text.strip()))]
    values = []
    offset = 0
    while opening := OPENING.search(text, offset):
        try:
            value, offset = DECODER.raw_decode(text, opening.start())
            values.append(_composed(value))
        except json.JSONDecodeError as error:
            offset = max(error.pos, opening.end())  # What stands inside a broken document is no answer.
        except (ValueError, ArithmeticError, RecursionError):
            return []
    return values


def _composed(value: Any) -> Any:
    """Return the value with its texts in one Unicode form. Escapes hid theirs until they were parsed."""
    if isinstance(value, dict):
        return {composed(key): _composed(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_composed, value))
    return composed(value) if isinstance(value, str) else value


def _json_text(episode: Episode) -> str | None:
    def as_number(value: Decimal) -> int | float:
        return int(value) if value.as_tuple().exponent == 0 and value.adjusted() < 100 else float(value)

    values = documents(episode.final)
    return " ".join(json.dumps(value, ensure_ascii=False, default=as_number) for value in values) or None


GRADERS = {
    "json": Grader(score=on_text(same_json), read=lambda episode: documents(episode.final) or None),
    "json_fields": Grader(score=on_text(same_fields), read=_json_text, is_partial=True),
}
