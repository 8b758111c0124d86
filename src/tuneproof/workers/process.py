"""A worker as a process: its environment, its log, its signals and how it reports failure."""

import errno
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneproof.errors import Exit, InputError, Interrupted, is_out_of_memory
from tuneproof.runtime import locks
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.devices import lease_gpus
from tuneproof.stages.job import Failure, Stage, failure_path
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers import interruption
from tuneproof.workers.progress import Progress
from tuneproof.workers.runner import run_stage

LOG = "log.txt"
MOVED = "TUNEPROOF_ENVIRONMENT"
KEPT = "Finished stages and checkpoints are kept: run the same command again."
NO_MEMORY = "Free some memory, run fewer stages at once with `--cores 1`, or lower `max_new_tokens`."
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


def main(job_files: list[Path]) -> int:
    os.environ.update(ENVIRONMENT)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interruption.handle)
    terminal = os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace")
    for place, job_file in enumerate(job_files):
        stage = Stage.read(job_file)
        progress, note = Progress(stage, terminal), failure_path(job_file)
        try:
            # A process that is killed cannot say so, so it says so beforehand.
            killed = f"the worker was killed, most likely for lack of memory. {NO_MEMORY} {KEPT}"
            Failure(exit=Exit.CRASH, message=killed).write(note)
            if (runtime := getattr(stage.recipe, "runtime", None)) and stage.state() == "todo":
                _move_to_its_environment(stage, runtime.device, job_files[place:], progress)
                lease_gpus(stage.gpus, progress.say)
            run_stage(stage, progress, _output_to(stage.folder / LOG))
            note.unlink()
        except (Exception, Interrupted) as error:
            failure = explain(error, stage)
            with suppress(OSError):
                # In place: on a full disk there may be no room for another file.
                note.write_text(failure.model_dump_json())
            progress.say(f"stopped: {failure.message}")
            return failure.exit
    return Exit.FINE


def _move_to_its_environment(stage: Stage, device: str, job_files: list[Path], progress: Progress) -> None:
    """Starts this process again with the Python of a locked environment, if the stage needs one and this is not it."""
    if isinstance(stage.recipe, TrainRecipe):
        os.environ.update(BACKENDS[stage.recipe.backend].variables(device, not stage.ray_address))
    if stage.image or not stage.environment or os.environ.get(MOVED) == stage.environment:
        return
    locks.create(stage.environment, progress.say)
    variables = {**os.environ, **locks.variables(), MOVED: stage.environment}
    python = str(locks.python_of(stage.environment))
    os.execve(python, [python, "-P", "-m", "tuneproof.workers", *map(str, job_files)], variables)


def explain(error: BaseException, stage: Stage) -> Failure:
    if isinstance(error, InputError):
        return Failure(exit=Exit.BAD_INPUT, message=str(error))
    if isinstance(error, Interrupted) or interruption.is_requested():  # Ray's processes may get it first.
        return Failure(exit=Exit.CRASH, message=f"it was interrupted. {KEPT}")
    # torch and safetensors wrap the system's errors in their own, so only the text is left.
    text, cause = "", error
    while cause:
        text, cause = f"{text} {type(cause).__name__} {cause}".lower(), cause.__context__  # type: ignore[assignment]
    no_room = [os.strerror(number).lower() for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    if any(words in text for words in [*no_room, "file write failed", "unexpected pos"]):
        message = f"the disk that holds {stage.folder.parent} is full. Make room; `tuneproof clean` may help. {KEPT}"
    elif is_out_of_memory(error):
        message = f"the worker ran out of memory. {NO_MEMORY} {KEPT}"
    else:
        summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        message = f"the worker crashed ({summary}). See {stage.folder / LOG}. {KEPT}"
    return Failure(exit=Exit.CRASH, message=message)


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Sends the libraries' chatter to the stage's log, where Snakemake will not wipe it."""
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
