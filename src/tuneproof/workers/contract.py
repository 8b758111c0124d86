"""What a stage's `run` hands back to the runner."""

from typing import NamedTuple, Protocol


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def advance(self, unit: str, done: int, total: int, **values: float) -> None:
        """Call it once before the work starts, too: the time left is counted from the first call."""


class Outputs(NamedTuple):
    files: list[str]
    """Files and folders in the stage's folder that the receipt vouches for."""
    rejected: bool = False
    chosen: int | None = None
    earlier_seconds: float = 0.0
    """Time that interrupted attempts spent on work that was kept."""
    peak_memory: int | None = None
    """In bytes, where the work was done by other processes: the most that one of them held."""
