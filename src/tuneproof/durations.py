"""Reads a `budget`, and writes times in the same way: "90s", "20m", "1h30m"."""

import math
import re

UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
PART = re.compile(r"(\d+(?:\.\d+)?) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?", re.ASCII)
MOST_DAYS = 365


def seconds_of(text: object) -> float:
    written = " ".join(str(text).lower().split())
    if not re.fullmatch(f"(?:{PART.pattern})+", written, re.ASCII):
        raise ValueError('Give a time with its unit, such as "90s", "20m" or "1h30m"')
    seconds = sum(float(number) * UNITS[unit[0]] for number, unit in PART.findall(written))
    if not 0 < seconds <= MOST_DAYS * UNITS["d"]:
        raise ValueError(f"Give more than nothing, and at most {MOST_DAYS} days")
    return seconds


def time_text(seconds: float) -> str:
    """Return the time in its two largest units."""
    if round(seconds) < UNITS["h"]:
        parts = zip(divmod(round(seconds), 60), "ms", strict=True)
    else:
        parts = zip(divmod(round(seconds / 60), 60), "hm", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def budget_text(seconds: float) -> str:
    """Return a budget that holds so many seconds: in whole minutes, and from an hour on in tens of them."""
    unit = 60 if seconds <= UNITS["h"] else 600
    return time_text(unit * math.ceil(seconds / unit))
