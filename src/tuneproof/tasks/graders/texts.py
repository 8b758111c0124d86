"""The `exact` and `regex` graders."""

import re


def exact(completion: str, answer: str) -> float:
    """The same text, apart from whitespace at its ends."""
    return float(completion.strip() == answer.strip() != "")


def matches_answer(completion: str, answer: str) -> float:
    """The answer is a pattern, which the whole completion matches."""
    return float(bool(completion.strip() and re.fullmatch(answer, completion.strip())))


def extracts_answer(pattern: re.Pattern[str], completion: str, answer: str) -> float:
    """The pattern's first group is the answer, wherever it matches. Without a group, it only has to match."""
    if not pattern.groups:
        return float(bool(completion.strip() and pattern.search(completion)))
    given = {(match[1] or "").strip() for match in pattern.finditer(completion)}
    return float(len(given) == 1 and exact(given.pop(), answer))
