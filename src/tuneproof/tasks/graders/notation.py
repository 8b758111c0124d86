"""Rewrites the many ways to write one text or one number into a plain one, for the graders."""

import re
import unicodedata
from decimal import Decimal

from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.graders.marks import WITH_DECIMAL_COMMA

FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{ARABIC DECIMAL SEPARATOR}": ".", "\N{ARABIC THOUSANDS SEPARATOR}": ","}
    | dict.fromkeys("\u061c\u200b\u200e\u200f", "")  # These are invisible.
)
OTHER_DIGIT = re.compile(r"[^\D0-9]")
WIDE_COMMA = re.compile("(?<![\uff10-\uff19])\uff0c|\uff0c(?![\uff10-\uff19]{3})|、")
MINUS = re.compile(
    r"(?:(?<![\d)] )(?<![\w)])(?:\N{EN DASH}|(?:minus|negative) )|[负負]|マイナス|마이너스 ?)(?=[$€£]?\d)"
)
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
SUPERSCRIPT = re.compile("(?<!m)(?<!ft)(?<!in)⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")  # The one in cm² is a part of the unit.
THIN_SPACE = re.compile(r"(?<=\d)(?:\\[,;: ]|[~\u00a0\u2009\u202f]) ?(?=\d{3}(?!\d))")
GROUPED = re.compile(r"(?<![\d.,/^_])[1-9]\d{0,2}(?:(?:[ '\u2019]\d{3})+|(?:,\d\d)+,\d{3})(?![\d/]|-[a-z])")
"""As in 12 500, the Swiss 12'500 and the Indian 1,25,000."""
DOTTED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3})+(?P<decimals>,\d+)?(?!\.?\d)")
DECIMAL_COMMA = re.compile(r"(?<![\d.])(?<!\d,)(\d+),(\d+)(?![.,]?\d)")
COMMA_LANGUAGE = re.compile(rf"\b(?:{WITH_DECIMAL_COMMA})\b", re.IGNORECASE)
SPANISH = re.compile(r"\brespuesta\b", re.IGNORECASE)
"""Spain groups thousands with points and Mexico with commas, so either sign does."""
SCALES = {
    2: "hundred|百(?!分|万|萬)|백(?!만)",
    3: "thousand|tausend|mille|mil(?! millones)|тыс(?:яч[аи]?)?|千(?![克米瓦卡焦帕赫伏万萬])|천(?!만)",
    4: "万|萬|만(?!큼)",
    5: "lakhs?|लाख",
    6: "million(?:s|en)?|mill[oó]n(?:es)?|milh(?:ão|ões)|milion[ei]|mio|млн|миллион(?:\u0430|ов)?|百万|百萬|백만",
    7: "crores?|करोड़|千万|千萬|천만",
    8: "亿|億|억",
    9: "billions?|milliard(?:s|en?)?|mil millones|mrd|млрд|миллиард(?:\u0430|ов)?",
    12: "trillions?",
}
"""The words for each power of ten. 千克 is a kilogram, and no thousand."""
WORD_END = "(?![a-z\u0430-\u044f])"
SCALE = re.compile("|".join(f"(?P<e{power}>(?:{words}){WORD_END})" for power, words in SCALES.items()), re.IGNORECASE)
ANY_SCALE = f"(?:{'|'.join(SCALES.values())}){WORD_END}"
AMOUNT = re.compile(r"(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?")
SCALED = re.compile(
    rf"(?<![\d./^]){AMOUNT.pattern}(?: ?{ANY_SCALE}){{1,2}}(?: ?{AMOUNT.pattern} ?{ANY_SCALE}){{0,9}}"
    r"(?:(?<![a-z])\d{1,4}(?!\d))?",
    re.IGNORECASE,
)
SCALE_IN_LATEX = re.compile(
    rf"(?<=\d)(?:\\[,; ]|[ ~])*\\(?:text|mathrm|mbox)\{{ ?({ANY_SCALE})([^{{}}]*)\}}", re.IGNORECASE
)
PARTS_OF = re.compile(r"(?<!\d)(\d+)分[之の](\d+)")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
MIXED_NUMBER = re.compile(r"(?<![\w.,/^])(\d{1,9}) +(\d{1,9})/(\d{1,9})(?![\d/^]|\.\d)")
EXPONENT = r"\^(?:[{(] ?([-+]?\d{1,3}) ?[})]|([-+]?\d{1,3})(?!\d|\.\d))"
TIMES_A_POWER_OF_TEN = re.compile(
    rf"(?<![\w.^/])(\d+(?:\.\d+)?) ?(?:\\times|\\cdot|[x*\N{{MULTIPLICATION SIGN}}·]) ?10{EXPONENT}"
)
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
"""Scripts without spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese."""


def narrow(text: str) -> str:
    """Return the composed text with full-width forms as ASCII. NFKC would also make 10² the same as 102."""
    return text if text.isascii() else composed(text).translate(FULL_WIDTH)


def caseless(text: str) -> str:
    """Return the text without case. Python would keep the dot of a Turkish İ as a character of its own."""
    return narrow(narrow(text).casefold().replace("i\N{COMBINING DOT ABOVE}", "i"))


def with_spaces(text: str) -> str:
    """Return the text with each character of UNSPACED as a word of its own."""
    return UNSPACED.sub(r" \g<0> ", text)


def plain_digits(text: str) -> str:
    r"""Return the text with the digits and signs of any script as ASCII, and `12\,500` as 12500."""
    if not text.isascii():
        text = narrow(WIDE_COMMA.sub(", ", text)).translate(SIGNS)
        text = PARTS_OF.sub(r"\2/\1", OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text))
    text = THIN_SPACE.sub("", MINUS.sub("-", text).replace("{,}", ",").replace("\\!", ""))
    return GROUPED.sub(lambda match: re.sub(r"\D", "", match[0]), text)


def with_decimal_points(text: str) -> str:
    """Return the text with 3,5 as 3.5 and 1.200,5 as 1200.5.

    Only 1,200 and 1.200 could be either. They are read as in English, unless the reply's word for "answer" is of a
    language that does otherwise.
    """
    has_commas = COMMA_LANGUAGE.search(text)
    has_points = has_commas or SPANISH.search(text)

    def undotted(match: re.Match[str]) -> str:
        is_grouped = match["decimals"] or match[0].count(".") > 1 or has_points
        return match[0].replace(".", "").replace(",", ".") if is_grouped else match[0]

    def pointed(match: re.Match[str]) -> str:
        whole, decimals = match.groups()
        may_be_grouped = len(decimals) == 3 and len(whole) <= 3 and whole != "0"
        return match[0] if may_be_grouped and (decimals == "000" or not has_commas) else f"{whole}.{decimals}"

    return DECIMAL_COMMA.sub(pointed, DOTTED.sub(undotted, text))


def plain_notation(text: str) -> str:
    r"""Return a text in plain digits with `1¾` and `1 3/4` as 7/4, `2 \times 10^{3}` as 2e3, and 7万 as 70000."""
    if not text.isascii():
        text = SUPERSCRIPT.sub(lambda match: f"^{{{match[0].translate(SUPERSCRIPTS)}}}", text)
        text = VULGAR_FRACTION.sub(_with_a_slash, text)
    text = SCALE_IN_LATEX.sub(
        lambda match: f" {match[1]}" + (f"\\text{{{match[2]}}}" if match[2].strip() else ""), text
    )
    text = MIXED_NUMBER.sub(_improper_fraction, SCALED.sub(_multiplied_out, text))
    return TIMES_A_POWER_OF_TEN.sub(lambda match: f"{match[1]}e{match[2] or match[3]}", text)


def _multiplied_out(match: re.Match[str]) -> str:
    """Return the digits of an amount such as 5 million, 1万2000 or 3億2千500万."""
    terms: list[Decimal] = []
    scale = 1
    for amount, words in zip(AMOUNT.findall(match[0]), AMOUNT.split(match[0])[1:], strict=True):
        power = sum(int(str(word.lastgroup)[1:]) for word in SCALE.finditer(words))
        scale = scale // 10 if not words and len(amount) == 1 else 10**power  # In Chinese, 1万5 is 15,000.
        smaller = sum(term for term in terms if term < scale)
        terms = [*(term for term in terms if term >= scale), (smaller + Decimal(amount.replace(",", ""))) * scale]
    return f"{sum(terms, Decimal()).normalize():f}"


def space_after_a_digit(match: re.Match[str]) -> str:
    """Return what keeps a rewritten fraction apart from the whole number before it."""
    return " " if match.string[match.start() - 1 : match.start()].isdigit() else ""


def _with_a_slash(match: re.Match[str]) -> str:
    return space_after_a_digit(match) + unicodedata.normalize("NFKC", match[0]).replace("\N{FRACTION SLASH}", "/")


def _improper_fraction(match: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, match.groups())
    return f"{whole * denominator + numerator}/{denominator}" if numerator < denominator else match[0]
