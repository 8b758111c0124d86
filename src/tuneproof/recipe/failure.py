"""The note that a job leaves when it cannot finish. Unlike a rejection it is no result, so the next run retries."""

from pathlib import Path

from tuneproof.errors import Exit
from tuneproof.storage import Frozen

FAILURE = "failure.json"


class Failure(Frozen):
    exit: Exit
    message: str


def failure_path(job_file: Path) -> Path:
    return job_file.with_name(FAILURE)
