"""Runs job files in this process for `python -m tuneproof.workers`: sets up its environment, libraries, log and
signals, and explains a failure."""

import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TextIO

from tuneproof.errors import Exit, InputError, Interrupted, is_out_of_memory, is_out_of_room
from tuneproof.runtime import locks
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.devices import lease_gpus
from tuneproof.stages.attempts import failure_note
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.failure import KEPT, LOG, Failure, failure_path, full_disk
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.stages.stage import Stage, TrainStage, read_stage
from tuneproof.stages.stopping import is_stopped
from tuneproof.workers import interruption
from tuneproof.workers.progress import Progress
from tuneproof.workers.runner import run_stage

MOVED = "TUNEPROOF_ENVIRONMENT"
NO_MEMORY = "Free some memory, run fewer stages at once with `--cores 1`, or lower `max_new_tokens`."
KILLED = Failure(exit=Exit.CRASH, message=f"the worker was killed, most likely for lack of memory. {NO_MEMORY} {KEPT}")
"""A process that is killed cannot say so, so it writes this beforehand."""
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "TOKENIZERS_PARALLELISM": "false",
}
FOR_TRAINING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "5000"}
"""torch's idle threads would spin for milliseconds, which counts as work, and on a shared machine takes most of the
time. With these they spin just long enough to catch the next operation, because waking them for each one is slow."""
OPTIONAL_LIBRARIES = frozenset({"bitsandbytes", "vllm", "wandb"})
"""trl 1.20 and peft 0.22 import these wherever they are installed, which takes seconds."""
SIGNALS = (signal.SIGINT, signal.SIGTERM)


def set_up() -> None:
    os.environ.update(ENVIRONMENT)
    for number in SIGNALS:
        signal.signal(number, interruption.handle)


def run_stages(job_files: list[Path], progress_file: Path | None = None) -> int:
    """Run the stages in order, until one fails. `progress_file` gets a copy of their progress lines."""
    stages = list(map(read_stage, job_files))
    for index, (job_file, stage) in enumerate(zip(job_files, stages, strict=True)):
        progress = Progress(stage, _terminal(), copy=progress_file)
        try:
            KILLED.write(failure_path(job_file))
            if interruption.is_requested() or is_stopped(job_file):  # The signal came before this process began.
                raise Interrupted
            if _needs_a_model(stage):
                _settle(stages[index:], progress)
            run_stage(stage, progress, _attempt(stage))
            failure_path(job_file).unlink()
        except (Exception, Interrupted) as error:
            failure = _note(error, stage, failure_path(job_file))
            if not isinstance(error, Interrupted):  # It may have failed before it had the lock.
                _note(error, stage, failure_note(stage.folder))
            progress.say(f"stopped: {'the disk is full' if is_out_of_room(error) else failure.message}")
            return failure.exit
    return Exit.FINE


def preload(job_files: list[Path]) -> None:
    """Import what the stages need, for the children of this process. Whatever fails here, `run_stages` reports."""
    with suppress(Exception, Interrupted):
        KILLED.write(failure_path(job_files[0]))
        if stages := list(filter(_needs_a_model, map(read_stage, job_files))):
            os.environ.update(FOR_TRAINING | os.environ)
            _settle(stages, Progress(stages[0], _terminal()))
            with _output_to(Path(os.devnull)):
                for stage in stages:
                    code_identity(stage.worker)
                    importlib.import_module(stage.worker)
            gc.freeze()  # A child's collections would touch, and so copy, every page.


def unused_libraries(stage: Stage) -> frozenset[str]:
    """Return the optional libraries that the stage has no use for. vLLM and verl get all that is installed."""
    runtime = stage.runtime
    is_on_ray = isinstance(stage.recipe, TrainRecipe) and BACKENDS[stage.recipe.backend].runs_on_ray
    if is_on_ray or (runtime and runtime.sampler == "vllm"):
        return frozenset()
    used = {"bitsandbytes"} if runtime and runtime.quantization else set()
    return OPTIONAL_LIBRARIES - used - ({"wandb"} if isinstance(stage, TrainStage) and stage.report_to else set())


def is_in_its_environment(stage: Stage) -> bool:
    return bool(stage.image) or stage.venv in (None, os.environ.get(MOVED))


@cache
def _terminal() -> TextIO:
    return os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace")


def _needs_a_model(stage: Stage) -> bool:
    return bool(stage.runtime) and stage.state() == "todo"


def _settle(stages: Sequence[Stage], progress: Progress) -> None:
    """Give this process the Python, the cards and the libraries to run these stages, from the first on."""
    _move_to_its_environment(stages[0], progress)
    lease_gpus(stages[0].gpus, progress.say)
    for name in OPTIONAL_LIBRARIES.intersection(*map(unused_libraries, stages)):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Python then takes it for not installed.


def _move_to_its_environment(stage: Stage, progress: Progress) -> None:
    """Start this process again with the Python of a locked environment, if the stage needs one and this is not it."""
    if isinstance(stage, TrainStage):
        os.environ.update(BACKENDS[stage.recipe.backend].variables(stage.recipe.runtime.device, not stage.ray_address))
        os.environ.update(FOR_TRAINING | os.environ)
    if not stage.venv or is_in_its_environment(stage):
        return
    locks.create(stage.venv, progress.say)
    variables = {**os.environ, **locks.variables(), MOVED: stage.venv}
    python = str(locks.python_of(stage.venv))
    os.execve(python, [python, "-P", "-m", "tuneproof.workers", *sys.argv[1:]], variables)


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


@contextmanager
def _attempt(stage: Stage) -> Iterator[None]:
    """Keep the stage's log and, for `tuneproof status`, its failure. The runner enters it under the stage's lock."""
    KILLED.write(note := failure_note(stage.folder))
    try:
        with _output_to(stage.folder / LOG):
            yield
    except (Exception, Interrupted) as error:
        _note(error, stage, note)
        raise
    note.unlink(missing_ok=True)


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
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
