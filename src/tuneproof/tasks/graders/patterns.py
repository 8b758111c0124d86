"""Implements `regex`, whose pattern is the answer, and `regex:PATTERN`, which finds the answer in a reply."""

import re
from functools import partial

from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.exact import exact
from tuneproof.tasks.graders.grader import Grader, composed, on_text


def matches_answer(completion: str, answer: str) -> float:
    """Score 1 if the whole completion matches the answer, which is a pattern."""
    return float(bool(completion.strip() and re.fullmatch(answer, completion.strip())))


def extracts_answer(pattern: re.Pattern[str], completion: str, answer: str) -> float:
    """Score 1 if the pattern's first group is the answer wherever it matches. Without a group, it only has to match."""
    if not pattern.groups:
        return float(bool(completion.strip() and pattern.search(completion)))
    given = {(match[1] or "").strip() for match in pattern.finditer(completion)}
    return float(len(given) == 1 and exact(given.pop(), answer))


def _extracted(pattern: re.Pattern[str], episode: Episode) -> object:
    match = pattern.search(composed(episode.final))
    return match and (match.groups() or episode.final)


def _with_pattern(text: str) -> Grader:
    try:
        pattern = re.compile(composed(text))
    except (re.error, OverflowError) as error:
        raise InputError(f"{'regex:' + text!r} is no regular expression ({error}). Correct it.") from None
    return Grader(
        score=on_text(partial(extracts_answer, pattern)),
        read=partial(_extracted, pattern),
        gold=None,
        needs_answers=bool(pattern.groups),
    )


GRADERS = {"regex": Grader(score=on_text(matches_answer), gold=None, with_argument=_with_pattern)}
