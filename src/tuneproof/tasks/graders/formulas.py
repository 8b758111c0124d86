"""Implements the `math` grader, which has math-verify decide whether two formulas are equivalent."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from tuneproof.tasks.graders.grader import Grader, on_text
from tuneproof.tasks.graders.marks import ANSWER_TAG, BOX, PHRASE, last_marked, marks
from tuneproof.tasks.graders.notation import COMMA_LANGUAGE, plain_digits, plain_notation, with_decimal_points
from tuneproof.tasks.graders.numbers import final_numbers, opens_the_working
from tuneproof.tasks.graders.qualifiers import contradict, is_a_time, same_time

DELIMITER = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$[^$]+\$")
WORD = re.compile(r"(?<![\\\w{])(?:[A-Za-z]{3,}|(?:or|is|of|to|be)\b):?|#+|[\u0400-\u1fff\u3000-\ud7af]+")
A_FORMULA = re.compile(r"\W*(?:\$[^$]+\$|\\\(.+?\\\)|(?:\\[a-z]++|(?![A-Za-z]{3})[^$])+)(?: [a-z]+){0,2}\W*")
"""A formula with no words around it but a unit."""
NUMBER = re.compile(r"\s*-?\$?\d{1,3}(?:,\d{3})*(?:\.\d+)?\.?\s*")
E_NOTATION = re.compile(r"(?<![\w.])(?:\d+(?:\.\d+)?|\.\d+)[eE][-+]?\d{1,3}(?![\w^]|\.\d)")
MAY_BE_EULERS = re.compile(r"(?<![\w.])(\d+e)([-+][1-9])(?![\w.^])")
"""2e-1 is 0.2, or twice Euler's number less one. Both readings count."""
ROOT = re.compile(
    r"(?:\\?(?<![A-Za-z])sqrt|√) ?\(((?:[^()]|\([^()]*\))*)\)"
    r"|(?:(?<![\\A-Za-z])sqrt|√) ?(\d+(?:\.\d+)?|[a-z]\b|\{[^{}]*\})"
)
ONE_WORD = re.compile(r"\s*[A-Za-z]+\.?\s*")
LAST_VARIABLE = re.compile(r"(?<=[\d}\s])(?:[cdghlmost]|ab|bc)(?=\s*(?:\}?\s*(?:\$|\\[)\]])|\}?\.?\s*$))")
MEASURE = re.compile(r"(?:^|[${=(]|\bis)\s*-?[\d.,/]+ ?(?:[mgsl]|(?<= )h)$")
"""A plain number with a unit of one letter, as in 5 m."""
PI = re.compile(r"π|(?<![\\A-Za-z])pi\b")
DECIMALS, DIGITS = 6, 15
"""math-verify rounds decimals to this many places, and takes a difference for 0 if it is 0 to this many."""
FEWEST_ZEROS = 4
"""A number with this many zeros after its point is compared to six significant digits."""


def same_formula(completion: str, answer: str) -> float:
    from math_verify import verify  # It imports sympy, which takes a second.

    given, gold = (_as_latex(_tagged(text)) for text in (completion, answer))
    if is_a_time(_final_words(gold)) and not re.search("frac|/", _final_words(given)):  # It may be a ratio.
        return float(same_time(_final_words(given), _final_words(gold)))
    is_prose = WORD.search(given) and not DELIMITER.search(given)
    has_parts = "," in gold and not NUMBER.fullmatch(gold)
    if is_prose and not has_parts and len(final_numbers(given)) > 1 and len(final_numbers(gold)) == 1:
        return 0.0  # math-verify would take the last of "17 or 18".
    readings = formulas(answer, is_gold=True), formulas(completion if has_parts else _from_its_last_box(completion))
    if not verify(*readings) or contradict(_final_words(given), _final_words(gold)):
        return 0.0
    # To math-verify's defaults, all tiny numbers are equal.
    zeros = max((zeros for reading in readings for value in reading for zeros in _zeros(value)), default=0)
    places = max(DECIMALS + (zeros if zeros >= FEWEST_ZEROS else 0), min(map(_written_places, readings)))
    if places == DECIMALS or readings[0] == readings[1]:
        return 1.0
    return float(verify(*readings, float_rounding=places, numeric_precision=DIGITS + 2 * zeros))


def _written_places(reading: list[Any]) -> int:
    """Return how many decimal places a formula has, if it is a plain decimal number."""
    decimals = (re.fullmatch(r"-?\d*\.(\d+)", text) for text in reading if isinstance(text, str))
    return max((len(match[1]) for match in decimals if match), default=0)


def _from_its_last_box(text: str) -> str:
    """Return the text without the boxes that it corrects. math-verify would make a set of them all."""
    found = marks(text)
    boxes = [mark for mark in found if mark.kind == "box" and mark.text.strip()]
    if boxes and boxes[-1].text.isdecimal() and found[-1].kind != "box":
        later = final_numbers(text)
        if later != final_numbers(boxes[-1].text) and len(later) == 1 and None not in later:
            return str(later.pop())
    last = sorted(last_marked(text, boxes, lambda box: {box}))
    return text if len(last) == len(boxes) else ", ".join(f"\\boxed{{{box.text}}}" for box in last)


def _zeros(formula: Any) -> Iterator[int]:
    """Yield how many zeros follow the decimal point in each number and each term of a parsed formula."""
    is_number = getattr(formula, "is_number", False)
    if is_number:
        with suppress(ArithmeticError, TypeError, ValueError):  # It may be infinite, or a sum that diverges.
            yield -Decimal(str(abs(formula.evalf(3)))).adjusted() - 1
    if not is_number or formula.is_Add:
        for part in formula if getattr(formula, "is_Matrix", False) else getattr(formula, "args", ()):
            yield from _zeros(part)


def _final_words(text: str) -> str:
    """Return the final answer as it is written, with its unit."""
    found = marks(text)
    if boxes := [mark.text for mark in found if mark.kind == "box" and mark.text.strip()]:
        return boxes[-1]
    if found and not opens_the_working(text, found[-1]):
        return found[-1].text
    return re.split(r"\n|(?<![ap]\.m)(?<![ap])\. |=", text.strip())[-1]


@lru_cache(maxsize=4096)
def formulas(text: str, is_gold: bool = False) -> list[Any]:
    """Parse the formulas in a text, as sympy expressions and as the text that math-verify found them in."""
    text = plain_digits(_tagged(text))
    is_prose_with_commas = COMMA_LANGUAGE.search(text) and not DELIMITER.search(text)
    text = _from_its_last_mark(with_decimal_points(text) if is_prose_with_commas else text)
    spellings = dict.fromkeys([_as_latex(text), _as_latex(MAY_BE_EULERS.sub(r"\1 \2", text))])
    return [reading for spelling in spellings for reading in _parsed(spelling, is_gold)]


def _tagged(text: str) -> str:
    """Return what stands in <answer> tags, if there are any. A text with several such answers gives none."""
    tagged = {answer.strip() for answer in ANSWER_TAG.findall(text)} - {"", "..."}
    return "" if len(tagged) > 1 else next(iter(tagged), text)


def _from_its_last_mark(text: str) -> str:
    """Return the text with no mark but that of its final answer. math-verify takes whatever follows an "answer:"."""
    found = marks(text)
    if not found or any(mark.kind == "box" and mark.text.strip() for mark in found):
        return text
    last = found[-1]
    is_a_step = "=" in last.sentence or (last.sentence[:1].isdigit() and not re.search(r"[\\^]", last.sentence))
    is_a_formula = not is_a_step and A_FORMULA.fullmatch(last.sentence)
    if opens_the_working(text, last) and not is_a_formula:
        return PHRASE.sub(" ", text)
    return PHRASE.sub("answer: ", text[last.start :], count=1)


def _as_latex(text: str) -> str:
    """Rewrite what math-verify 0.9 misreads: it takes 2e3 for a product with e, and 5 sqrt(3) for 5."""
    text = E_NOTATION.sub(lambda match: f"{Decimal(match[0]):f}", plain_notation(plain_digits(text)))
    for _ in range(2):  # The second pass finds a root within a root.
        text = ROOT.sub(lambda match: f"\\sqrt{{{match[1] or match[2]}}}", text)
    return PI.sub(r"\\pi ", text)


def _parsed(text: str, is_gold: bool) -> list[Any]:
    """math-verify looks for LaTeX between delimiters only, so a bare formula gets some."""
    from math_verify import LatexExtractionConfig, parse

    if not DELIMITER.search(text) and not is_gold and WORD.search(text) and not ONE_WORD.fullmatch(text):
        # In prose, the formula is what follows "the answer is", or else what the last line ends in.
        marked = [mark.text if mark.text.startswith(f"{mark.sentence}!") else mark.sentence for mark in marks(text)]
        formula = WORD.split(marked[-1])[0] if marked else WORD.split(text.strip().splitlines()[-1])[-1]
        formula = marked[-1] if marked and ONE_WORD.fullmatch(marked[-1]) else formula
        is_a_word = marked and formula != marked[-1] and formula.strip() in ("A", "I")
        if is_a_word or not re.search(r"[\w\\]", formula):
            numbers = final_numbers(text)
            return parse(text) if "%" in text or len(numbers) != 1 or None in numbers else parse(f"${numbers.pop()}$")
        text = formula.strip(" *,")
    if not text.strip():
        return []
    if DELIMITER.search(text) or NUMBER.fullmatch(text):
        is_latex = any(map(str.strip, BOX.findall(text)))
    else:
        text = f"${' '.join(text.split()).rstrip('.')}$"
        is_latex = bool(re.search(r"\\[a-z]|\^", text))
    text = LAST_VARIABLE.sub(_kept_from_being_a_unit, text)
    # Where LaTeX does not parse, math-verify would go on to take any number within it for the whole.
    return parse(text, [LatexExtractionConfig()]) if is_latex else parse(text)


def _kept_from_being_a_unit(variable: re.Match[str]) -> str:
    """math-verify 0.9 drops a last letter such as t or c as a unit, and so takes 3t for 3. Braces prevent that."""
    before = variable.string[: variable.end()]
    is_text = re.search(r"\\(?:text|math|mbox)[a-z]*\{[^{}]*$", before)
    return variable[0] if is_text or MEASURE.search(before) else f"{{{variable[0]}}}"


GRADERS = {
    "math": Grader(
        score=on_text(same_formula),
        read=lambda episode: formulas(episode.final) or None,
        packages=("math-verify", "sympy"),
        load=lambda: formulas("0"),
    )
}
