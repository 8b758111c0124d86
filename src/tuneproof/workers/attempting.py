"""Surrounds an attempt at a stage, for jobs.py: sends its output to its log, and says in one line why it failed."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TextIO

from tuneproof.errors import Exit, InputError, Interrupted, is_out_of_memory, is_out_of_room
from tuneproof.stages.attempts import failure_note
from tuneproof.stages.failure import KEPT, LOG, Failure, full_disk
from tuneproof.stages.scratch import Scratch
from tuneproof.stages.stage import Stage
from tuneproof.workers import interruption
from tuneproof.workers.progress import Progress

NO_MEMORY = "Free some memory, run fewer stages at once with `--cores 1`, or lower `max_new_tokens`."
KILLED = Failure(exit=Exit.CRASH, message=f"the worker was killed, most likely for lack of memory. {NO_MEMORY} {KEPT}")
"""A process that is killed cannot say so, so it writes this beforehand."""


def attempt(stage: Stage, scratch: Scratch, work: Callable[[Progress], None]) -> Exit:
    """Do some work for a stage, unless the start has been stopped. If it fails, tell the workflow's end why."""
    progress, note = Progress(stage, _terminal()), scratch.failure_file(stage.folder.name)
    try:
        KILLED.write(note)
        if interruption.is_requested() or scratch.is_stopped():
            raise Interrupted
        work(progress)
        note.unlink()
    except (Exception, Interrupted) as error:
        failure = _note(error, stage, note)
        if not isinstance(error, Interrupted):  # It may have failed before it had the lock.
            _note(error, stage, failure_note(stage.folder))
        progress.say(f"stopped: {'the disk is full' if is_out_of_room(error) else failure.message}")
        return failure.exit
    return Exit.FINE


@contextmanager
def logging_to_its_folder(stage: Stage) -> Iterator[None]:
    """Keep the stage's log and, for `tuneproof status`, its failure. The runner enters it under the stage's lock."""
    KILLED.write(note := failure_note(stage.folder))
    try:
        with output_to(stage.folder / LOG):
            yield
    except (Exception, Interrupted) as error:
        _note(error, stage, note)
        raise
    note.unlink(missing_ok=True)


def explain(error: BaseException, stage: Stage) -> Failure:
    if isinstance(error, InputError):
        return Failure(exit=Exit.BAD_INPUT, message=str(error))
    if isinstance(error, Interrupted) or interruption.is_requested():  # Ray's processes may get it first.
        return Failure(exit=Exit.CRASH, message=f"it was interrupted. {KEPT}")
    if is_out_of_room(error):
        return full_disk(stage.folder.parent)
    if is_out_of_memory(error):
        message = f"the worker ran out of memory. {NO_MEMORY} {KEPT}"
    else:
        summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        message = f"the worker crashed ({summary}). See {stage.folder / LOG}. {KEPT}"
    return Failure(exit=Exit.CRASH, message=message)


def _note(error: BaseException, stage: Stage, path: Path) -> Failure:
    failure = explain(error, stage)
    with suppress(OSError):
        path.write_text(failure.model_dump_json())  # In place: on a full disk there may be no room for another file.
    return failure


@cache
def _terminal() -> TextIO:
    return os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace")


@contextmanager
def output_to(log: Path) -> Iterator[None]:
    """Send the libraries' chatter to the stage's log, which every attempt adds to."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab") as file:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    except Exception:
        with suppress(OSError):
            traceback.print_exc()
        raise
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
