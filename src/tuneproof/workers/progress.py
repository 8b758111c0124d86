"""Prints a worker's progress as plain lines, which stay readable when stages run side by side or write to a file."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TextIO

SECONDS_BETWEEN_LINES = 10
ENOUGH_SECONDS, ENOUGH_SHARE, ENOUGH_UNITS = 30, 0.1, 50
"""The time left is shown once the pace has been measured for this long, and over this share or this many units."""


class Work(Protocol):
    """A stage, or the order of a command."""

    @property
    def title(self) -> str: ...


class Progress:
    """The `Reporter` of a worker that runs as a process."""

    def __init__(self, work: Work, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._prefix = f"[{work.title}]"
        self._stream = stream
        self._clock = clock
        self._done: int | None = None
        self._first_result: tuple[float, int] | None = None
        self._last_line = -float("inf")

    def say(self, text: str) -> None:
        with suppress(OSError):  # A closed terminal is no reason to lose a run.
            self._stream.write(f"{self._prefix} {text}\n")
            self._stream.flush()

    def advance(self, unit: str, done: int, total: int, **values: float) -> None:
        is_a_start = self._done is None or done <= self._done  # A retry starts from the same step or an earlier one.
        self._done = done
        if is_a_start:
            self._first_result = None
            return
        now = self._clock()
        # The pace is measured from the first result. That leaves out the warm-up, and when results come in batches,
        # it spans whole batches.
        since, done_then = self._first_result = self._first_result or (now, done)
        if done == total or now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            words = [f"{unit} {done}/{total}", *(f"{name} {value:.3g}" for name, value in values.items())]
            if left := _seconds_left(now - since, done - done_then, total - done):
                words.append(f"{_as_clock(left)} left")
            self.say("  ".join(words))


def _seconds_left(seconds: float, measured: int, remaining: int) -> int | None:
    if seconds < ENOUGH_SECONDS or measured < min(ENOUGH_SHARE * (measured + remaining), ENOUGH_UNITS):
        return None
    return round(seconds / measured * remaining)


def _as_clock(seconds: int) -> str:
    minutes, seconds = divmod(seconds, 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
