"""The contract between the runner and a stage's module, which has one function:

def run(stage: DataStage, progress: Reporter) -> Outputs:
    progress.say("counting")
    (stage.folder / "count.txt").write_text("3")
    return Outputs(["count.txt"])
"""

from typing import NamedTuple, Protocol


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def advance(self, unit: str, done: int, total: int, **values: float) -> None:
        """Report that `done` of `total` units are finished. Call it before the work starts too, and before a retry."""


class Outputs(NamedTuple):
    files: list[str]
    """The receipt vouches for these files and folders in the stage's folder, as far as they exist."""
    rejected: bool = False
    chosen: int | None = None
    earlier_seconds: float = 0.0
    """Interrupted attempts spent this time on work that was kept."""
    peak_memory: int | None = None
    """If other processes did the work, this is the most bytes that one of them held."""
