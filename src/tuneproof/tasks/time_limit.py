"""A time limit for Python code in this process. Needs the standard library alone."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_SECONDS = 2e6
"""The system's timers take little more."""


class OutOfTime(BaseException):
    """Not an `Exception`, so that the code which is being timed does not swallow it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return

    def ring(*_: object) -> None:
        raise OutOfTime

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, LONGEST_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
