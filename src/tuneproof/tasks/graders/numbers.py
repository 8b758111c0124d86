"""Implements the `number` grader, which finds the one number that a completion gives as its final answer."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import partial

from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.grader import Grader, on_text
from tuneproof.tasks.graders.marks import EXPLANATION, OR, Mark, last_marked, marks
from tuneproof.tasks.graders.notation import (
    EXPONENT,
    plain_digits,
    plain_notation,
    space_after_a_digit,
    with_decimal_points,
)

# A minus is a sign only where it cannot be a subtraction or a hyphen. Scripts from Thai on put no space before one.
NUMBER = re.compile(
    r"(?P<sign>(?:(?<![\w)])|(?<=[\u0e00-\ud7af]))-)?[$€£¥₹]?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    r"(?:/(?P<denominator>[1-9]\d*))?"
)
DIGIT = re.compile(r"\d")
# What stands between two numbers that are offered side by side.
ALTERNATIVE = re.compile(rf"[\s,;|]*(?:and\s+)?|\D{{0,30}}{OR}\D{{0,30}}| o |か")
BEFORE_A_VALUE = re.compile(r"\W*(?:(?!not )[a-z]+,? )?\W*(?:[A-Za-z] ?= ?\W*)?")
"""As in "about $18" or "x = 18"."""
AFTER_A_VALUE = re.compile(
    r"[^\w\s,(=]{0,5}(?:[^\W\d]{1,4}| [A-Z]{1,3})?(?: [^\W\dA-Z]+){0,2}(?:(?: per |/)\w+)?"
    r"[^\w,(=]{0,9}(?:$|,(?!.*=)|[;—]|(?<= )\(|[-\N{EN DASH}] [A-Za-z]{2}|,? ?\b(?:because|since|as)\b)"
)
"""A value that stands alone has at most a unit before its clause ends."""
EQUATION = re.compile(r"(?:(?!\b(?:because|since|as|when|where|if|for|and|so)\b|[,;] |\w \().)*=")
"""A calculation up to its last "=", unless that stands in a remark after the answer."""
IN_WORDS = re.compile(r" (?:times|plus|minus|divided by|multiplied by) \W?\d")
CONCLUSION = re.compile(
    r"(?:\. |\n)\W{0,9}(?:so|therefore|thus|hence|that makes|(?:in )?total)\b[^\n]*\d[^\d]*\Z", re.I
)
"""A last sentence that draws a result, which shows that what came before was working."""
ASSIGNMENT = re.compile(r"\W*[A-Za-z] ?=")
FIRST_STEP = re.compile(r"(?<=\n)[ *]*1[.)][ *]+\S|1[.)]\s.{0,500}[\n.;,] ?2[.)]\s|(?:- |(?<=\* ))[^\n]*\n[-*] ", re.S)
"""The start of a numbered or bulleted list."""
HEADING = re.compile(r"\d+(?:\.\d+)*(?:[.):][ *]+\S| +[A-Z][a-z])")
"""As in "#### 1. Count the jars"."""
STEP_NUMBER = re.compile(r"^\*\*\d+[.)][ *]+\w", re.MULTILINE)
FINAL = re.compile(r"(?:^|[.\n])\W*(?:the )?final \Z", re.IGNORECASE)
ASIDE = re.compile(r"\([^()]*\)")

LATEX_TEXT = re.compile(r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]*)\}")
LATEX_FRACTION = re.compile(r"\\[cdt]?frac ?(?:\{ ?(-?[\d.,]+) ?\}|(\d)) ?(?:\{ ?(\d+) ?\}|(\d))")
UNIT_POWER = re.compile(
    r"(?<![A-Za-z\\])([ckm]?m|in|ft|yd|mi|s|[a-z]{4,}) ?\^(?:\{-?[123]\}|[23])|\^\{?(?:\\circ|o\b)\}?"
)
POWER = re.compile(rf"(?<![\w.,^])([1-9]\d{{0,3}}){EXPONENT}(?!\^)")

# A number with one of these next to it is only a part of a formula or of a time, or is denied.
FUNCTION = r"(?:\\?sqrt|√|\\(?:[cdt]?frac|binom|overline|log|ln|exp|sin|cos|tan))"
CONSTANT = r"(?:\\(?:pi|theta|alpha|infty)|π|\bpi\b)"
OPERATOR = r"(?:[+*/÷·\N{MULTIPLICATION SIGN}]|\\(?:times|cdot|div|pm))"
FORMULA_BEFORE = re.compile(
    rf"(?:\^[{{(]?|[A-Za-z]_\{{?|{FUNCTION}(?:\[\d\])? ?[{{(]?|\\[cdt]?frac\{{.*\}}\{{"
    rf"|(?:[\d)}}]|\b[a-z]|{CONSTANT}) ?{OPERATOR} ?|\d:|\bnot )$"
)
FORMULA_AFTER = re.compile(
    rf":(?!00)\d|\)?\^|\.?(?:\\,| )?(?:{FUNCTION}|{CONSTANT})|(?:[xyzi]|pi)\b(?! [a-z]{{2}})"
    rf"| ?{OPERATOR} ?(?:[\d(]|{FUNCTION}|{CONSTANT})"
)
# Only a marked answer is held to this, since elsewhere a dash is as often a hyphen.
DIFFERENCE_BEFORE, DIFFERENCE_AFTER = re.compile(r"\b[a-z] ?- ?$"), re.compile(r" ?[-~\N{EN DASH}] ?[\d\\]| to \d")
BOXED_FORMULA = re.compile(r"[<>≤≥±]|\\(?:[lgn]eq?|pm)\b|\d ?: ?\d|\d[a-z] ?[-+] ?\d|\d!")
"""A bound, a ratio or a factorial is no number. Outside a box, these signs are as often punctuation."""
CONTEXT = 60
"""How many characters before a number are looked at."""
Run = list[re.Match[str]]


def number(completion: str, answer: str) -> float:
    """Score 1 if the completion gives one final number, and it equals the answer's."""
    given = final_numbers(completion)
    return float(len(given) == 1 and None not in given and given == final_numbers(answer))


def final_numbers(text: str) -> set[Fraction | None]:
    r"""Return every value that `text` offers as its final answer: the last marked one, or else the last number.

    None stands for a formula that is no plain number, such as 5\sqrt{2}.
    """
    text = _without_markup(text)
    found = marks(text)
    marked = last_marked(text, found, partial(_stated, text)) or last_marked(text, found, partial(_closing, text))
    if marked or not (runs := _runs(text)):
        return marked
    last_sentence = max(text.rfind(end, 0, runs[-1][0].start()) for end in (". ", "\n"))
    bold = [run for run in runs if run[0].start() > last_sentence and _is_bold(run)]
    return set(map(_value, bold[0] if len(bold) == 1 else runs[-1]))


def opens_the_working(text: str, mark: Mark) -> bool:
    """Tell whether a mark is a heading, or leads into steps that go on after its sentence."""
    if mark.is_enclosed:
        return False
    if FIRST_STEP.match(text, mark.text_start) or (mark.kind == "hashes" and HEADING.match(mark.text)):
        return True
    goes_on = DIGIT.search(text, mark.end) and not EXPLANATION.match(text, mark.end)
    may_be_a_step = mark.kind == "label" and not NUMBER.fullmatch(mark.text.strip(' *$.%"'))
    is_a_step = may_be_a_step and (
        CONCLUSION.search(text, mark.end) or (ASSIGNMENT.match(mark.text) and "=" in text[mark.end :])
    )
    return bool(goes_on and (is_a_step or not _starts_with_its_value(mark)) and not _is_called_final(text, mark))


def _without_markup(text: str) -> str:
    text = LATEX_TEXT.sub(r"\1", text.replace("\\$", "$").replace("\\left", "").replace("\\right", ""))
    text = plain_notation(with_decimal_points(plain_digits(text)))
    if "frac" in text:
        text = plain_notation(LATEX_FRACTION.sub(_with_a_slash, text))
    text = UNIT_POWER.sub(lambda match: match[1] or "", text)
    return POWER.sub(lambda match: str(Fraction(match[1]) ** int(match[2] or match[3])), text)


def _with_a_slash(match: re.Match[str]) -> str:
    return f"{space_after_a_digit(match)}{match[1] or match[2]}/{match[3] or match[4]}"


def _stated(text: str, mark: Mark) -> set[Fraction | None]:
    """Return the value that a mark encloses or starts with, or that of a sentence which is labelled as the answer."""
    if mark.is_enclosed:
        span = mark.text.rpartition("=")[2]
        is_formula = mark.kind == "box" and BOXED_FORMULA.search(span) and DIGIT.search(span)
        return {None} if is_formula else _first(span) if _starts_with_a_number(span) else _only(span)
    if opens_the_working(text, mark):
        return set()
    if _starts_with_its_value(mark):
        return _first(_after_an_equation(mark.sentence))
    # "To check the answer: ..." and "This answer is right, since ..." do not overrule an earlier mark.
    is_labelled = mark.kind == "label" and not text[mark.start].islower()
    return _only(mark.sentence) if is_labelled or _is_called_final(text, mark) else set()


def _closing(text: str, mark: Mark) -> set[Fraction | None]:
    return set() if opens_the_working(text, mark) else _only(mark.sentence)


def _is_called_final(text: str, mark: Mark) -> bool:
    return mark.kind == "label" and bool(FINAL.search(text[max(0, mark.start - CONTEXT) : mark.start]))


def _starts_with_its_value(mark: Mark) -> bool:
    """Anything may follow "The answer is 7". But "Answer: 7 cars are parked" may well be a first step."""
    if mark.kind == "statement":
        span = _after_an_equation(mark.sentence)
        return _starts_with_a_number(span) and not IN_WORDS.match(span, _runs(span)[0][0].end())
    span = mark.sentence
    return _starts_with_a_number(span) and bool(AFTER_A_VALUE.match(span, _runs(span)[0][-1].end()))


def _starts_with_a_number(span: str) -> bool:
    first = NUMBER.search(span)
    return bool(first and BEFORE_A_VALUE.fullmatch(span, 0, first.start()))


def _after_an_equation(span: str) -> str:
    equation = EQUATION.match(span)
    return span[equation.end() :] if equation else span


def _first(span: str) -> set[Fraction | None]:
    runs = _runs(span)
    return _values(runs[0]) if runs else set()


def _only(sentence: str) -> set[Fraction | None]:
    """Return a sentence's number in bold, or else all that follow its last "=", since any of them may be meant."""
    result = sentence.rpartition("=")[2]
    runs = list(filter(_is_bold, _runs(sentence))) or _runs(ASIDE.sub("", result)) or _runs(result)
    return {value for run in runs for value in _values(run)}


def _is_bold(run: Run) -> bool:
    text, start = run[0].string, run[0].start()
    is_in_bold = text.endswith("**", 0, start) and text.count("**", 0, start) % 2 == 1
    return is_in_bold and not STEP_NUMBER.match(text, start - len("**"))


def _values(run: Run) -> set[Fraction | None]:
    is_difference = DIFFERENCE_BEFORE.search(_before(run[0])) or DIFFERENCE_AFTER.match(run[0].string, run[-1].end())
    return {None} if is_difference else set(map(_value, run))


def _runs(text: str) -> list[Run]:
    """Return the numbers of `text`, with those that are offered side by side in one list."""
    runs: list[Run] = []
    for match in NUMBER.finditer(text):
        if runs and ALTERNATIVE.fullmatch(text, runs[-1][-1].end(), match.start()):
            runs[-1].append(match)
        else:
            runs.append([match])
    return runs


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - CONTEXT) : match.start()].rpartition("\n")[2]


def _value(match: re.Match[str]) -> Fraction | None:
    if FORMULA_BEFORE.search(_before(match)) or FORMULA_AFTER.match(match.string, match.end()):
        return None
    value = Decimal(f"{match['sign'] or ''}{match['digits'].replace(',', '')}e{match['exponent'] or 0}")
    return Fraction(value) / Fraction(Decimal(match["denominator"] or 1))


def _only_number(episode: Episode) -> object:
    """Return the reply's number. A reply that offers several has given none."""
    numbers = final_numbers(episode.final)
    return next(iter(numbers)) if len(numbers) == 1 else None


GRADERS = {"number": Grader(score=on_text(number), read=_only_number)}
