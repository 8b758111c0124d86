"""Implements the `number` grader, which finds the one number that a completion gives as its final answer."""

import re
from decimal import Decimal
from fractions import Fraction

# A minus is a sign only where it cannot be a subtraction or a hyphen.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?[$€£]?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    r"(?:/(?P<denominator>[1-9]\d*))?"
)
# Ways to mark a final answer, the most deliberate first.
MARKERS = [
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"####[ \t]*([-$€£.]*\d[^\n#]*)"),
    re.compile(r"answer\b[ \t*]*(?:is\b|:|=)[\s:*]*((?:(?!answer\b|\.\s)[^\n])*)", re.IGNORECASE),
]
# What stands between two numbers that are offered side by side.
ALTERNATIVE = re.compile(r"[\s,;|]*(?:and\s+)?|\D{0,30}\b(?:or|maybe|perhaps)\b\D{0,30}", re.IGNORECASE)
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def number(completion: str, answer: str) -> float:
    """Score 1 if the completion gives one final number, and it equals the answer's."""
    given = final_numbers(completion)
    return float(len(given) == 1 and given == final_numbers(answer))


def final_numbers(text: str) -> set[Fraction]:
    """Return every value that `text` offers as its final answer: the marked ones, or else the last number."""
    text = LATEX_FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$"))
    for marker in MARKERS:
        # "The answer is 3 + 4 = 7" offers 7.
        spans = [span.rpartition("=")[2] for span in marker.findall(text)]
        if marked := {value for span in spans for value in _side_by_side(span, from_end=False)}:
            return marked
    return _side_by_side(text, from_end=True)


def _side_by_side(text: str, from_end: bool) -> set[Fraction]:
    """Return the first or last number of `text`, with the alternatives that are listed next to it."""
    runs: list[list[re.Match[str]]] = []
    for match in NUMBER.finditer(text):
        if runs and ALTERNATIVE.fullmatch(text, runs[-1][-1].end(), match.start()):
            runs[-1].append(match)
        else:
            runs.append([match])
    return {_value(match) for match in runs[-1 if from_end else 0]} if runs else set()


def _value(match: re.Match[str]) -> Fraction:
    value = Decimal(f"{match['sign'] or ''}{match['digits'].replace(',', '')}e{match['exponent'] or 0}")
    return Fraction(value) / Fraction(Decimal(match["denominator"] or 1))
