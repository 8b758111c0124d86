"""SIGTERM and Ctrl-C end a worker at once, except in training, which first finishes its step and saves it."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tuneproof.errors import Interrupted

_requested = False
_deferred = False


def handle(number: int, frame: FrameType | None) -> None:
    global _requested
    is_first = not _requested
    _requested = True
    if is_first and not _deferred:
        raise Interrupted


def is_requested() -> bool:
    return _requested


@contextmanager
def deferred() -> Iterator[None]:
    """Keep a signal from ending the block. The caller must poll `is_requested` instead."""
    global _deferred
    _deferred = True
    try:
        yield
    finally:
        _deferred = False
