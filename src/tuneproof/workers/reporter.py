"""How a stage tells the user what it is doing. Only a protocol, so that new wording changes no fingerprint."""

from typing import Protocol


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def advance(self, unit: str, done: int, total: int, **values: float) -> None:
        """Call it once before the work starts, too: the time left is counted from the first call."""
