"""What a stage's `run` hands back to the runner."""

from typing import NamedTuple


class Outputs(NamedTuple):
    files: list[str]
    """Files and folders in the stage's folder that the receipt vouches for."""
    rejected: bool = False
    chosen: int | None = None
    earlier_seconds: float = 0.0
    """Time that interrupted attempts spent on work that was kept."""
    peak_memory: int | None = None
    """In bytes, where the work was done by other processes: the most that one of them held."""
