"""Runs one of Snakemake's jobs, and then short ones from the backlog that are ready, while the libraries are loaded.

There are two ways to go on. On a CPU, the worker only imports, and forks a child for each job, so a proof inherits
nothing from a training. CUDA does not survive a fork, so elsewhere a worker that has evaluated goes on in the same
process with other evaluations of its model, and one that has trained ends.
"""

import multiprocessing
import signal
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType

from filelock import BaseFileLock, FileLock, Timeout

from tuneproof.errors import Exit
from tuneproof.stages.backlog import Backlog, ShortJob, finish_mark
from tuneproof.stages.failure import failure_path
from tuneproof.stages.stage import Stage, read_stage
from tuneproof.workers import interruption
from tuneproof.workers.process import (
    OPTIONAL_LIBRARIES,
    SIGNALS,
    is_in_its_environment,
    preload,
    run_stages,
    unused_libraries,
)

MOST_SECONDS = {"transformers": 30, "vllm": 180}
"""A worker spends at most this long on further jobs, by their estimates. It is three start-ups of that sampler.

Snakemake learns only at the end that the worker's own job is done, so what waits for that job may be delayed as long.
"""
_stage = cache(read_stage)


def run_and_go_on(job_files: list[Path], backlog_file: Path) -> int:
    """Return the exit code of the worker's own job. A further one that fails is left for Snakemake to start."""
    own = _stage(job_files[-1])
    goes_on = backlog_file.exists() and own.runtime and own.state() == "todo"
    short_jobs = Backlog.read(backlog_file).jobs if goes_on else []
    others = [job for job in short_jobs if job.job_files != job_files]
    # A long evaluation keeps a process of its own, whose threads need not wait as a training's do.
    forks = bool(others) and _can_fork(own) and (_trains(own) or len(others) < len(short_jobs))
    run = _run_in_a_child if forks else run_stages
    with _claim(job_files):
        if finish_mark(job_files).exists():
            return Exit.FINE
        if code := run(job_files, None):
            return code
        finish_mark(job_files).touch()
    if others and (forks or not _trains(own)):
        deadline = time.monotonic() + MOST_SECONDS[own.recipe.runtime.sampler]  # type: ignore[union-attr]
        while not interruption.is_requested() and (taken := _take(others, own, forks, deadline)):
            job, claim = taken
            if run(job.job_files, _progress_file(job)):
                break
            _progress_file(job).rename(finish_mark(job.job_files))
            claim.release()
    return Exit.FINE


def _take(jobs: list[ShortJob], own: Stage, forks: bool, deadline: float) -> tuple[ShortJob, BaseFileLock] | None:
    """Claim the first job that is ready, suits this worker, would end in time, and has not been begun by another."""
    for job in jobs:
        is_ready = _is_open(job) and all(mark.exists() for mark in job.after)
        if is_ready and time.monotonic() + job.seconds <= deadline and _suits(_stage(job.job_files[-1]), own, forks):
            with suppress(Timeout):
                (claim := _claim(job.job_files)).acquire(timeout=0)
                if _is_open(job):
                    _progress_file(job).touch()
                    return job, claim
                claim.release()
    return None


def _claim(job_files: list[Path]) -> BaseFileLock:
    """Return the lock that a worker holds while it has the job. Unlike a stage's lock, it also covers the imports."""
    return FileLock(job_files[-1].with_name("claim"))


def _progress_file(job: ShortJob) -> Path:
    return job.job_files[-1].with_name("progress.txt")


def _is_open(job: ShortJob) -> bool:
    traces = [finish_mark(job.job_files), _progress_file(job), *map(failure_path, job.job_files)]
    return not any(path.exists() for path in traces)


def _suits(stage: Stage, own: Stage, forks: bool) -> bool:
    """Return whether Snakemake would have given the stage the same Python, libraries, cards and threads."""
    if _surroundings(stage) != _surroundings(own):
        return False
    return forks or (not _trains(stage) and stage.files.get("model") == own.files.get("model"))


def _surroundings(stage: Stage) -> tuple[object, ...]:
    return stage.image, stage.venv, stage.gpus, unused_libraries(stage)


def _trains(stage: Stage) -> bool:
    return stage.recipe.kind == "train"


def _can_fork(stage: Stage) -> bool:
    """The optional libraries start threads or count on a usual exit, and macOS's own do not survive a fork."""
    if not is_in_its_environment(stage):  # The worker will start again there, and ask again.
        return False
    return sys.platform == "linux" and not stage.gpus and unused_libraries(stage) == OPTIONAL_LIBRARIES


def _run_in_a_child(job_files: list[Path], progress_file: Path | None) -> int:
    """This process never computes: OpenMP would hang in its children, and they would inherit the state."""
    preload(job_files)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(run_stages(job_files, progress_file)))

    def pass_on(number: int, frame: FrameType | None) -> None:
        with interruption.deferred():
            interruption.handle(number, frame)
        child.terminate()  # If the signal has reached it too, it ignores this second one.

    child.start()
    usual = {number: signal.signal(number, pass_on) for number in SIGNALS}
    child.join()
    for number, handler in usual.items():
        signal.signal(number, handler)
    return Exit.CRASH if child.exitcode is None or child.exitcode < 0 else child.exitcode
