"""Measures `work_seconds`, the cost of training alone. Unlike wall time, it does not grow on a shared machine."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class WorkClock:
    """Counts card-seconds on `cards` GPUs, and without any, the core-seconds that `cpu_seconds` reads."""

    def __init__(self, cards: int, cpu_seconds: Callable[[], float] = time.process_time) -> None:
        self._read = (lambda: time.monotonic() * cards) if cards else cpu_seconds
        self.restart()

    def restart(self) -> None:
        self._started = self._read()

    def lap(self) -> float:
        """Return the work since the last lap or restart."""
        started = self._started
        self.restart()
        return round(self._started - started, 4)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what is no training, such as a probe or a checkpoint. Pauses may be nested."""
        counted = self._read() - self._started
        yield
        self._started = self._read() - counted
