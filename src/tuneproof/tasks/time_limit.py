"""Limits the time of Python code in this process. The child process imports it, so it uses the standard library."""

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

    def interrupt(*_: object) -> None:
        raise OutOfTime

    earlier_handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, LONGEST_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier_handler)
