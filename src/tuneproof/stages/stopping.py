"""Marks a start of the workflow as stopped. Whatever gets the signal makes the mark, and no stage begins after it.

A signal reaches only the processes that exist, and Snakemake or a worker may be about to start another.
"""

from contextlib import suppress
from pathlib import Path

STOPPED = "stopped"


def mark_stopped(scratch: Path) -> None:
    with suppress(OSError):  # Without a scratch folder there are no jobs yet.
        (scratch / STOPPED).touch()


def is_stopped(job_file: Path) -> bool:
    return (job_file.parent.parent / STOPPED).is_file()
