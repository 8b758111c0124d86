"""Gives each worker a GPU of its own, among all of this user's tuneproof commands on the machine."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tuneproof.errors import InputError
from tuneproof.recipe.environment import gpu_ids

POLL_SECONDS = 0.5
_held: list[BaseFileLock] = []
"""Until the process ends, however it ends: CUDA cannot be given another card once it has started."""


def lease_gpus(count: int, say: Callable[[str], None]) -> None:
    """Shows torch exactly that many. With more, trl would refuse to start."""
    if _held:
        return
    # Not in TMPDIR, which differs between shells and in images.
    # Slurm numbers each job's own cards from 0, so its jobs must not share their locks.
    folder = Path("/tmp", f"tuneproof-gpus-{os.getuid()}", os.environ.get("SLURM_JOB_ID", ""))
    ids, has_waited = gpu_ids() if count else [], False
    if len(ids) < count:
        raise InputError(f"this stage needs {count} GPUs, and {len(ids)} are visible. Lower `gpus`, or set `device`.")
    while len(free := _take(folder, ids, count)) < count:
        while _held:  # All or none, or two workers could wait for each other's.
            _held.pop().release()
        if not has_waited:
            say("waiting for a free GPU")
        has_waited = True
        time.sleep(POLL_SECONDS)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(free)


def _take(folder: Path, ids: list[str], count: int) -> list[str]:
    taken: list[str] = []
    for name in ids:
        if len(taken) < count:
            try:
                (lock := FileLock(folder / name.replace("/", "_"))).acquire(timeout=0)
            except Timeout:
                continue
            _held.append(lock)
            taken.append(name)
    return taken
