"""Implements the `math` grader, which has math-verify decide whether two formulas are equivalent."""

import re
from functools import lru_cache
from typing import Any

from tuneproof.tasks.graders.numbers import final_numbers

DELIMITER = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$[^$]+\$")
WORD = re.compile(r"(?<![\\\w{])(?:[A-Za-z]{3,}|(?:or|is|of|to|be)\b):?|#+")
MARKED = re.compile(r"(?:answer\b[ *]*(?:is\b|:|=)[ :*]*|####)(.*)", re.IGNORECASE)
NUMBER = re.compile(r"\s*-?\$?\d{1,3}(?:,\d{3})*(?:\.\d+)?\.?\s*")


def same_formula(completion: str, answer: str) -> float:
    from math_verify import verify  # It imports sympy, which takes a second.

    is_prose = WORD.search(completion) and not DELIMITER.search(completion)
    if is_prose and len(final_numbers(completion)) > 1 and len(final_numbers(answer)) == 1:
        return 0.0  # math-verify would take the last of "17 or 18".
    return float(verify(formulas(answer, is_gold=True), formulas(completion)))


@lru_cache(maxsize=4096)
def formulas(text: str, is_gold: bool = False) -> list[Any]:
    """Parse the formulas in a text. math-verify looks for LaTeX between delimiters only, so a bare one gets some."""
    from math_verify import parse

    if not DELIMITER.search(text) and not is_gold and WORD.search(text):
        # In prose, the formula is what follows "the answer is", or else what the last line ends in.
        marked = MARKED.findall(text)
        formula = WORD.split(marked[-1])[0] if marked else WORD.split(text.strip().splitlines()[-1])[-1]
        if not re.search(r"[\w\\]", formula):
            return parse(text)
        text = formula.strip(" *,")
    if not text.strip():
        return []
    is_bare = not (DELIMITER.search(text) or NUMBER.fullmatch(text))
    return parse(f"${' '.join(text.split()).rstrip('.')}$" if is_bare else text)
