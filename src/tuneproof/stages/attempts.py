"""Tells how an unfinished stage's last attempt went. Workers and `prepare` write it, and `status` reads it."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuneproof.stages.store import stage_lock

LOCK_WAIT_SECONDS = 0.5
"""A lock that is free again within this time may have been held only by `is_running`."""


def failure_note(folder: Path) -> Path:
    """Return where a stage's last `Failure` is kept. It is beside the lock, because the folder may not exist yet."""
    return Path(stage_lock(folder).lock_file).with_suffix(".failure.json")


@contextmanager
def is_running(folder: Path) -> Iterator[bool]:
    """Yield whether a worker has the stage. If none has, none can start within the block. No file is made."""
    lock = Path(stage_lock(folder).lock_file)
    if not lock.exists():
        yield False
        return
    with lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_held = False
        except BlockingIOError:
            is_held = True
        yield is_held
