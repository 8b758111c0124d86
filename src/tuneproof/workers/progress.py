"""Progress as plain lines, which stay readable when stages run side by side or write to a file."""

import time
from contextlib import suppress
from typing import TextIO

from tuneproof.stages.job import Stage

SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, stage: Stage, stream: TextIO) -> None:
        self._prefix, self._stream = f"[{stage.recipe.kind} {stage.label}]", stream
        self._first: tuple[float, int] | None = None
        self._last_line = -float("inf")

    def say(self, text: str) -> None:
        with suppress(OSError):  # A closed terminal is no reason to lose a run.
            self._stream.write(f"{self._prefix} {text}\n")
            self._stream.flush()

    def advance(self, unit: str, done: int, total: int, **values: float) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first = now, done
        elif done == total or now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            left = (now - self._first[0]) / (done - self._first[1]) * (total - done)
            shown = [f"{name} {value:.3g}" for name, value in values.items()]
            self.say("  ".join([f"{unit} {done}/{total}", *shown, f"{_clock(left)} left"]))


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
