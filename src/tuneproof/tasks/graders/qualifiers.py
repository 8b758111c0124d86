"""Reads what math-verify 0.9 drops or misreads in an answer, for the `math` grader: times, units, bases and names."""

import re
from string import ascii_lowercase

LATEX = re.compile(r"\\(?:text|math)[a-z]*|\\mbox|\\[,;: ()\[\]]|[{}$~*]")
COMMAND = re.compile(r"\\[A-Za-z]+")
TIME = re.compile(
    r"(?<![\d:])([01]?\d|2[0-4])(?: ?: ?([0-5]\d)(:[0-5]\d)?|(?= *[ap]\.? ?m\b)) *(?:([ap])\.? ?m\b)?", re.I
)
BASE = re.compile(r"(?<![A-Za-z\\])\d[\dA-F]*\)? ?_ ?(\d+)")
UNIT = re.compile(r"(?<=[\d ])([A-Za-z]+)(?: ?\^ ?(\d))?[ .]*$")
DATE = re.compile(r"\b\d{4}-\d\d-\d\d\b|\b\d\d?/\d\d?/\d{4}\b")
NO_UNIT = re.compile(r"\b(?:or (?:more|less|fewer)|at (?:least|most)|(?:ten|hundred|thousand)ths)\b")
"""Words that change the value, but that math-verify drops as it drops a unit."""
UNITS = (
    *("mm|millimet(er|re)s?", "cm|centimet(er|re)s?", "m|met(er|re)s?", "km|kilomet(er|re)s?"),
    *("in|inch(es)?", "ft|foot|feet", "yd|yards?", "mi|miles?"),
    *("mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "ml|millilit(er|re)s?", "l|lit(er|re)s?"),
    *("s|sec(ond)?s?", "min(ute)?s?", "h|hrs?|hours?", "days?", "weeks?", "months?", "years?"),
    *("cents?", "dollars?", "euros?", "deg(ree)?s?", "rad(ian)?s?"),
    *("north", "south", "east", "west", "bce?", "ad|ce", "increase|gain|profit|more", "decrease|loss|less"),
)
"""Each pattern holds the names of one unit."""
NAME = re.compile(r"[A-Za-z]{2,}")


def is_a_time(answer: str) -> bool:
    return bool(TIME.fullmatch(_bare(answer).strip(" .")))


def same_time(given: str, gold: str) -> bool:
    """Tell whether the two name one time of day. To math-verify, 2:30 is a ratio, and so equals 1:15."""
    hour = _bare(given).strip(" .")
    times, [wanted] = TIME.findall(f"{hour}:00" if hour.isdecimal() else _bare(given)), TIME.findall(_bare(gold))

    def clock(time: tuple[str, ...], has_half: bool) -> tuple[int, str, str]:
        hour, minute, second, half = time
        hours = int(hour) % 12 + 12 * (half.lower() == "p") if half and has_half else int(hour)
        return hours, minute or "00", second or ":00"

    def is_wanted(time: tuple[str, str, str, str]) -> bool:
        is_half_left_out = not (time[3] and wanted[3]) and clock(time, False) == clock(wanted, False)
        return is_half_left_out or clock(time, True) == clock(wanted, True)

    return bool(times) and all(map(is_wanted, times))


def contradict(given: str, gold: str) -> bool:
    """Tell whether the two have different bases, dates or units, or spell a name in different orders.

    A base or a unit that only one of them has is no contradiction, since the question may have named it.
    """
    given, gold = _bare(given), _bare(gold)
    if NO_UNIT.findall(given) != NO_UNIT.findall(gold):
        return True
    for read in (BASE.findall, DATE.findall, _units, _powers):
        if (first := set(read(given))) and (second := set(read(gold))) and first != second:
            return True
    words = {word.lower() for word in NAME.findall(COMMAND.sub(" ", given))}
    names = {word.lower() for word in NAME.findall(COMMAND.sub(" ", gold)) if not _is_a_product(word, gold)}
    return any(set(name) == set(word) for name in names - words for word in words - names)


def _is_a_product(word: str, formula: str) -> bool:
    """Tell whether the word's letters are factors. Those stand among operators, or are such as ab, rt and xyz."""
    is_usual = re.fullmatch("[a-df-hj-np-tv-z]+", word) and (len(word) == 2 or word in ascii_lowercase)
    return bool(is_usual or re.search(r"[-+^/]|\\frac|\\sqrt|\d" + word, formula))


def _units(text: str) -> list[str]:
    last = UNIT.search(text)
    return [unit for unit in UNITS if last and re.fullmatch(unit, last[1], re.IGNORECASE)]


def _powers(text: str) -> list[str]:
    return [last[2]] if (last := UNIT.search(text)) and last[2] and _units(text) and len(last[1]) > 1 else []


def _bare(text: str) -> str:
    return " ".join(LATEX.sub(" ", text).split())
