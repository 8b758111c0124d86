"""The errors that users see without a traceback, and the exit codes."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    FINE = 0
    CRASH = 1
    BAD_INPUT = 2
    REJECTED = 3


class InputError(Exception):
    """A mistake that the user can mend. The message is one line: where, what, and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


class Interrupted(BaseException):
    """The process was asked to stop. Not an `Exception`, so that no library swallows it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a misspelt name."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "Remove it."
