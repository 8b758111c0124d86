"""The errors that users see without a traceback, and the exit codes."""

import difflib
import errno
import os
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    FINE = 0
    CRASH = 1
    BAD_INPUT = 2
    REJECTED = 3


class InputError(Exception):
    """The user made a mistake that they can mend. The message is one line: where, what, and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


class Interrupted(BaseException):
    """The process was asked to stop. This is no `Exception`, so that no library swallows it."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch and other libraries wrap the system's errors in their own, so only the text is left."""
    signs = ("memoryerror", "out of memory", "allocate memory", "bad_alloc", "alloc_failed")
    text = f"{type(error).__name__} {error}".lower()
    return error is not None and (any(sign in text for sign in signs) or is_out_of_memory(error.__context__))


def is_out_of_room(error: object) -> bool:
    """Tell whether an error or a message is about a full disk. torch and safetensors keep only the system's text."""
    signs = [os.strerror(number).lower() for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    if any(sign in str(error).lower() for sign in [*signs, "file write failed", "unexpected pos"]):
        return True
    return isinstance(error, BaseException) and is_out_of_room(error.__context__)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the remedy for a misspelt name."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "Remove it."
