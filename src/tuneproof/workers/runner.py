"""Runs one stage for a worker: under its lock, at most once, on unchanged inputs, with its receipt written last."""

import importlib
import os
import resource
import shutil
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType

from filelock import Timeout

from tuneproof.errors import InputError
from tuneproof.runtime.model_files import check_model_files
from tuneproof.runtime.models import folder_digest, model_files
from tuneproof.runtime.software import installed_version, public_version
from tuneproof.stages.attempts import LOCK_WAIT_SECONDS
from tuneproof.stages.code_lock import is_as_planned
from tuneproof.stages.payments import LEDGER, read_ledger
from tuneproof.stages.receipts import RECEIPT, RECIPE, Cost, Receipt, altered, require_intact
from tuneproof.stages.recipes import LocalModel, Model, ServedModel
from tuneproof.stages.stage import BaselineStage, DataStage, ScoringStage, Stage, TrainStage
from tuneproof.stages.store import link_to_twin, stage_lock
from tuneproof.storage import CHECKPOINTS, file_digests, flush_to_disk, newest_first
from tuneproof.tasks.user.guard import EditGuard
from tuneproof.workers.contract import Reporter


def run_stage(
    stage: Stage, progress: Reporter, attempt: AbstractContextManager[None] | None = None, start_seconds: float = 0.0
) -> None:
    """Run the stage unless it is finished or blocked. `attempt` is entered around the work, if there is any."""
    lock = stage_lock(stage.folder)
    try:
        lock.acquire(timeout=LOCK_WAIT_SECONDS)
    except Timeout:
        progress.say("waiting for another process, which is running this stage")
        lock.acquire(poll_interval=0.5)
    try:
        link_to_twin(stage.folder)
        if stage.state() == "todo":
            if (stage.folder / RECEIPT).exists():  # It describes a training that is gone, or it cannot be read.
                _set_aside(stage.folder.resolve())
            stage.recipe.write(stage.folder / RECIPE)
            with attempt or nullcontext():
                _run(stage, progress, start_seconds)
    finally:
        lock.release()


def _set_aside(folder: Path) -> None:
    """Give the folder a stage's name that ends in no fingerprint, so that `tuneproof clean` offers to remove it."""
    folder.rename(folder.with_name(f"{folder.name}-{time.time_ns():016x}"))
    folder.mkdir()


def _run(stage: Stage, progress: Reporter, start_seconds: float) -> None:
    started = time.monotonic()
    if cuda := _cuda_in_use():  # An earlier stage has run in this process.
        cuda.reset_peak_memory_stats()
    software = _checked_software(stage)
    place = _checked_place(stage)
    print(f"Environment: {place}", flush=True)
    _check_files(stage)
    judges_calls = []
    if isinstance(stage, ScoringStage):
        EditGuard(stage.code.values())  # Before a model loads.
        for ledger in filter(None, (code.ledger for code in stage.code.values())):
            ledger.folder.mkdir(parents=True, exist_ok=True)
        judges_calls = [judge.calls.name for judge in stage.judges.values()]
    for role, folder in stage.inputs.items():
        if role != "subject" or stage.recipe.kind != "prove":  # A proof reports damage as its verdict.
            require_intact(folder)
    outputs = importlib.import_module(stage.worker).run(stage, progress)
    files = [stage.folder / RECIPE]
    for name in [*outputs.files, *judges_calls]:
        files += [stage.folder / name, *(stage.folder / name).rglob("*")]
    flush_to_disk(files)
    subject, paid = stage.inputs.get("subject"), read_ledger(stage.folder / LEDGER)
    cost = _cost(time.monotonic() - started + outputs.earlier_seconds, software, place, outputs.peak_memory)
    Receipt(
        fingerprint=stage.recipe.fingerprint,
        files=file_digests(stage.folder, files),
        subject=stage.subject_digest(),
        rejected=outputs.rejected,
        subject_was_damaged=bool(outputs.rejected and subject and altered(subject)),
        chosen=outputs.chosen,
        cost=cost.replace(start_seconds=round(start_seconds, 2)),
        paid=paid,
    ).write(stage.folder / RECEIPT)
    for total in paid:
        progress.say(str(total))
    (stage.folder / LEDGER).unlink(missing_ok=True)
    _remove_checkpoints(stage)


def _remove_checkpoints(stage: Stage) -> None:
    """Leave only the one that a longer training may go on from."""
    removed = [stage.folder / CHECKPOINTS]
    if isinstance(stage, TrainStage) and stage.keeps_checkpoint:
        removed = list(set(removed[0].glob("*")) - set(newest_first(removed[0])[:1]))
        removed += [shorter / CHECKPOINTS for shorter in stage.shorter if (shorter / RECEIPT).exists()]
    for folder in removed:
        shutil.rmtree(folder, ignore_errors=True)


def _cuda_in_use() -> ModuleType | None:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _cost(seconds: float, software: dict[str, str], place: str, other_processes_memory: int | None) -> Cost:
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
    if cuda := _cuda_in_use():
        memory = cuda.max_memory_allocated()
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else None
    return Cost(
        seconds=round(seconds, 2),
        threads=threads,
        peak_memory_mb=(other_processes_memory or memory) // 2**20,
        software=software,
        environment=place,
        ended=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    )


def _checked_place(stage: Stage) -> str:
    if not stage.image:
        return "virtual environment"
    if not {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"} & os.environ.keys():
        raise InputError("this stage was planned for an image, but was started outside it. Start it with Snakemake.")
    return f"image {stage.image.digest}"


def _checked_software(stage: Stage) -> dict[str, str]:
    """Return the full versions of what is installed, once they are known to be the recipe's."""
    versions = {}
    if not is_as_planned(stage.worker, stage.recipe):
        raise InputError("tuneproof's own code changed after this run was planned. Run the same command again.")
    for package, planned in _planned_software(stage).items():
        version = installed_version(package)
        if version is None or public_version(version) != planned:
            lack = f"this stage needs {package} {planned}, but {sys.executable} has {version or 'none'}."
            if not stage.image:
                raise InputError(f"{lack} Run `make setup`, or install tuneproof with its `trl` extra.")
            or_do_without = ', or set `sampler = "transformers"`' * (package == "vllm")
            raise InputError(f"{lack} Name an image with the versions of envs/{stage.image.lock}.lock{or_do_without}.")
        versions[package] = version
    return versions


def _planned_software(stage: Stage) -> dict[str, str]:
    if stage.runtime:
        return stage.runtime.software
    return stage.recipe.software if isinstance(stage, DataStage | BaselineStage) else {}


def _check_files(stage: Stage) -> None:
    """Refuse a file that was edited after planning: the result would be stored under the wrong fingerprint."""
    for role, path in stage.files.items():
        match stage.recipe.models.get(role):
            case LocalModel(content=content):
                is_same = path.is_dir() and folder_digest(path) == content
            case ServedModel(tokenizer=LocalModel(content=content)):
                is_same = path.is_dir() and folder_digest(path, model_files(weights=False)) == content
            case _:  # A data stage checks the examples that it has read.
                is_same = path.exists()
        if not is_same:
            raise InputError(f"{path} changed after this run was planned. Run the same command again.")
        if isinstance(stage.recipe.models.get(role), Model):  # Planning may have had another transformers, or none.
            check_model_files(path, f"{role} {path}", generates=role != "scorer")
