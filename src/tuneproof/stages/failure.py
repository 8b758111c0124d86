"""The note that a worker leaves if it fails, which the workflow's end and `tuneproof status` read."""

from pathlib import Path

from tuneproof.errors import Exit
from tuneproof.storage import Frozen

FAILURE, LOG = "failure.json", "log.txt"


class Failure(Frozen):
    """A stage that cannot finish leaves this note. Unlike a rejection it is no result, so the next run retries."""

    exit: Exit
    message: str


KEPT = "Finished stages and checkpoints are kept: run the same command again."
DISK_IS_FULL = "is full. Make room; `tuneproof clean` may help."


def full_disk(folder: Path) -> Failure:
    return Failure(exit=Exit.CRASH, message=f"the disk that holds {folder} {DISK_IS_FULL} {KEPT}")


def failure_path(stage_file: Path) -> Path:
    return stage_file.with_name(FAILURE)
