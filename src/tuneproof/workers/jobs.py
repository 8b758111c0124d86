"""Runs the stages of a job, for `python -m tuneproof.workers`.

This process never computes. It forks a child for each training, and one for the stages in between, so a proof
inherits nothing from a training, and a stage that fails or is killed costs only the stages that need it.
"""

import os
import signal
import sys
import time
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import FrameType

import psutil

from tuneproof.errors import Exit
from tuneproof.stages.job import Job
from tuneproof.stages.scratch import Scratch
from tuneproof.stages.stage import Stage, TrainStage
from tuneproof.workers import interruption
from tuneproof.workers.attempting import KILLED, attempt, logging_to_its_folder
from tuneproof.workers.process import settle_child, settle_job
from tuneproof.workers.progress import Progress
from tuneproof.workers.runner import run_stage

SIGNALS = (signal.SIGINT, signal.SIGTERM)
LOOK_SECONDS = 2


def run_job(job_file: Path) -> int:
    """Return 0 if every stage had its turn and none failed."""
    for number in SIGNALS:
        signal.signal(number, interruption.handle)
    waiting: list[Stage] = list(Job.read(job_file).stages)
    scratch = Scratch(job_file.parent)
    code: int = attempt(waiting[0], scratch, partial(settle_job, waiting))
    if code:
        return code
    start_seconds = time.time() - psutil.Process().create_time()
    while waiting:
        together = list(takewhile(lambda stage: not isinstance(stage, TrainStage), waiting)) or waiting[:1]
        failed, start_seconds = _run_in_a_child(together, scratch, start_seconds), 0.0
        if not (culprit := _first_unfinished(together, scratch) if failed else None):
            waiting = waiting[len(together) :]
            continue
        code = failed
        if interruption.is_requested() or scratch.is_stopped():
            break
        waiting = _unaffected(waiting, culprit)
    return code


def _first_unfinished(stages: list[Stage], scratch: Scratch) -> Stage | None:
    """Return the stage at which a child died. There is none if a library crashed only as the child was ending."""
    for stage in stages:
        if (note := scratch.failure_file(stage.folder.name)).exists():
            return stage
        if stage.state() == "todo":
            KILLED.write(note)
            return stage
    return None


def _unaffected(stages: list[Stage], failed: Stage) -> list[Stage]:
    """Return the stages after the one that failed, but for those that need it."""
    lost, others = {failed.folder}, []
    for stage in stages[stages.index(failed) + 1 :]:
        if lost.isdisjoint(stage.needs()):
            others.append(stage)
        else:
            lost.add(stage.folder)
    return others


def _run_in_a_child(stages: list[Stage], scratch: Scratch, start_seconds: float) -> int:
    """The child ends as any Python does, because vLLM, Ray and the loggers clean up then."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        sys.exit(_run_until_one_fails(stages, scratch, start_seconds))

    def pass_on(number: int, frame: FrameType | None) -> None:
        with interruption.deferred():
            interruption.handle(number, frame)
        os.kill(child, signal.SIGTERM)  # If the signal has reached it too, it ignores this second one.

    def look_for_a_stop(number: int, frame: FrameType | None) -> None:
        if scratch.is_stopped() and not interruption.is_requested():  # No signal reaches a job on a cluster.
            pass_on(number, frame)

    usual = {number: signal.signal(number, pass_on) for number in SIGNALS}
    usual[signal.SIGALRM] = signal.signal(signal.SIGALRM, look_for_a_stop)
    signal.setitimer(signal.ITIMER_REAL, LOOK_SECONDS, LOOK_SECONDS)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in usual.items():
        signal.signal(number, handler)
    return Exit.CRASH if code < 0 else code


def _run_until_one_fails(stages: list[Stage], scratch: Scratch, start_seconds: float) -> int:
    def run(stage: Stage, progress: Progress) -> None:
        if stage.runtime and stage.state() == "todo":
            settle_child(stages, progress)
        run_stage(stage, progress, logging_to_its_folder(stage), start_seconds if stage is stages[0] else 0.0)

    for stage in stages:
        if failed := attempt(stage, scratch, partial(run, stage)):
            return failed
    return Exit.FINE
