"""Tells whether a data set's answers are code, sets of labels or ordered lists, for the grader that `init` suggests.

Shared words say nothing about such answers: a wrong query shares most of the right one's.
"""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean, median
from textwrap import dedent
from typing import TypeVar

from tuneproof.data.example import Example
from tuneproof.data.shapes.rows.answers import LABELS_COLUMN, are_labels
from tuneproof.data.shapes.rows.packed import unpacked

Item = TypeVar("Item")
LOOKED_AT = 500
CODE = re.compile(
    r"\A\W*(?:SELECT\s|"
    r"(?i:select\s.*\bfrom\s+[\w\"`(\[.]+(?:\s*;|\s*\Z|\s.*\b(?:where|join|by|limit)\b)|with \w+ as ?\("
    r"|insert into \w|update \S+ set |delete from \w|(?:create|alter|drop) (?:table|view|index) |match \(|prefix \w*:))"
    r"|```|\A=[A-Z]+\(|</\w+>\s*\Z|\A\w+\.\w+[(\[]"
    r"|^[^\n]*(?:\w\(|=|\b(?:if|for|while) \()[^\n]*[;{][ \t]*$|\)\s*\{.*\}|\) ?=> |^#include|^\s*def \w+"
    r"|\A(?:sudo )?[a-z][\w.-]* (?:[^\n]* )?(?:--?[a-zA-Z][\w-]*|\| [a-z]+|&&)(?: |=|\Z)",
    re.DOTALL | re.MULTILINE,
)
"""Queries, fenced blocks, a sheet's formulas, markup, languages with braces, and a shell's commands."""
SYMBOL = re.compile(r"[][(){}=<>_*|\\^]")
SYMBOLS_IN_CODE = 0.1
PYTHON_NODES = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Return, ast.For, ast.While, ast.Lambda)
SEPARATOR = re.compile(r"\s*(?:,(?!\d{3}\b)|[;|\n、\uff0c]|-+>|→| [<>] )\s*")
NUMBERED = re.compile(r"(?:^|\n)\W*(?:step )?1[.):] .*\s\W*(?:step )?2[.):] ", re.DOTALL | re.IGNORECASE)
ORDER_COLUMN = re.compile(r"steps|order|rank|sequence|sorted|path|route|plan|moves|actions", re.IGNORECASE)
ASKS_FOR_ORDER = re.compile(
    r"\b(?:sort|rank|reorder|arrange|reverse|order (?:the|these)|in (?:\w+ )?order(?! to)|ascending|descending)\b", re.I
)
WORDS_IN_AN_ITEM, FEWEST_ITEMS = 4, 3


def is_code(answers: Sequence[str]) -> bool:
    """Tell whether a third of the answers are plainly in a programming or query language."""
    return _share(answers, lambda answer: bool(CODE.search(answer[:2000])) or _is_python(answer)) > 1 / 3


def is_mostly_symbols(answers: Sequence[str]) -> bool:
    """Tell whether the answers are dense with brackets and operators, as patterns and logical forms are."""
    return _share(answers, lambda answer: len(SYMBOL.findall(answer)) > max(2, SYMBOLS_IN_CODE * len(answer))) > 1 / 2


def items(answer: str) -> list[str]:
    """Return the items of a JSON list of plain values, or the parts of a text between commas, arrows or the like."""
    values = unpacked(answer)
    if isinstance(values, str):
        return list(filter(None, SEPARATOR.split(answer.strip("[]()."))))
    is_flat = isinstance(values, list) and not any(isinstance(value, list | dict) for value in values)
    return list(map(str, values)) if is_flat else [answer]


def are_label_sets(examples: Sequence[Example], column: str | None) -> bool:
    answers = {example.answer for example in examples}
    lists = [items(answer) for answer in answers]
    if max(map(len, lists)) < 2 or are_ordered(examples, column):
        return False
    if any(answer.startswith("[") for answer in answers):
        are_numbers = all(item.isdecimal() for listed in lists for item in listed)
        return bool(LABELS_COLUMN.search(column or "")) if are_numbers else are_labels(lists, column)
    # In "Lyon, France" the parts come back too, but never alone.
    alone, combined = ({item for listed in lists for item in listed if (len(listed) > 1) == many} for many in (0, 1))
    is_named = LABELS_COLUMN.search(column or "") and (column or "").lower().endswith("s")
    return _are_short(lists) and bool(is_named or len(alone & combined) > len(combined) / 2)


def are_ordered(examples: Sequence[Example], column: str | None) -> bool:
    """Tell whether the answers are lists in which the order plainly matters."""
    answers = [example.answer for example in examples]
    lists = [items(answer) for answer in answers]
    if median(map(len, lists)) < 2:
        lists = [answer.split() for answer in answers]
        is_a_list = _share(lists, lambda words: not any(word.isalpha() and len(word) > 1 for word in words)) > 1 / 2
        is_a_list = is_a_list or _share(examples, _reorders_its_prompt) > 1 / 2
    else:
        is_a_list = _are_short(lists) or all(answer.startswith("[") for answer in answers)
    if _share(answers, lambda answer: bool(NUMBERED.search(answer))) > 1 / 2:
        return True
    if not is_a_list or median(map(len, lists)) < 2:
        return False
    orders = Counter(frozenset(listed) for listed in set(map(tuple, lists)))
    return bool(
        ORDER_COLUMN.search(column or "")
        or _share(examples, lambda example: bool(ASKS_FOR_ORDER.search(example.prompt))) > 1 / 2
        or _share(answers, lambda answer: "->" in answer or "→" in answer or " > " in answer) > 1 / 2
        or _share(lists, lambda listed: len(set(listed)) < len(listed)) > 1 / 10
        or (len(set(map(len, lists))) == 1 and max(orders.values()) > 2)  # They are rankings of the same things.
    )


def are_listed(answers: Sequence[str]) -> bool:
    """Tell whether most answers are several short items, or several numbers, in an order that may matter."""
    lists = [answer.split() if re.fullmatch(r"[-\d. ]+", answer) else items(answer) for answer in answers]
    are_sentences = _share(answers, lambda answer: answer.endswith((".", "。", "!", "?"))) > 1 / 2
    return median(map(len, lists)) >= FEWEST_ITEMS and _are_short(lists) and not are_sentences


def _reorders_its_prompt(example: Example) -> bool:
    words = example.answer.lower().split()
    asked = re.findall(r"[\w'&.-]*\w", example.prompt.lower())
    return bool(ASKS_FOR_ORDER.search(example.prompt)) and set(words) <= set(asked)


def _are_short(lists: Sequence[list[str]]) -> bool:
    return _share(lists, lambda listed: all(_words(item) <= WORDS_IN_AN_ITEM for item in listed)) > 9 / 10


def _words(item: str) -> float:
    return max(len(item.split()), len(item.encode()) / 9 if not item.isascii() else 0)


def _is_python(answer: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(dedent(answer))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    calls = [node.func for node in nodes if isinstance(node, ast.Call)]
    # "Paris (France)" and f(x) parse as calls too.
    has_call = any(re.search(rf"\b{call.id}\(", answer) for call in calls if isinstance(call, ast.Name) and call.id[3:])
    has_method = any(isinstance(call, ast.Attribute) for call in calls)
    return has_call or has_method or any(isinstance(node, (*PYTHON_NODES, ast.comprehension)) for node in nodes)


def _share(values: Sequence[Item], holds: Callable[[Item], bool]) -> float:
    return fmean(map(holds, values[:: len(values) // LOOKED_AT + 1]))
