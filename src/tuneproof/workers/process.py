"""Gives a worker's process what its stages need: the right Python, environment variables, libraries and cards."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneproof.runtime import locks
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.devices import lease_gpus
from tuneproof.runtime.libraries import OPTIONAL_LIBRARIES, can_share_imports, unused_libraries
from tuneproof.stages.code_lock import is_as_planned
from tuneproof.stages.stage import Stage, TrainStage
from tuneproof.workers import host_variables
from tuneproof.workers.attempting import output_to
from tuneproof.workers.contract import Reporter

MOVED = "TUNEPROOF_ENVIRONMENT"
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "TOKENIZERS_PARALLELISM": "false",
    # Both would compile kernels with nvcc. Triton's need none.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "FLA_TILELANG": "0",
}
IDLE_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "5000"}
"""torch's idle threads would spin for milliseconds, which counts as work, and on a shared machine takes most of the
time. With these they spin just long enough to catch the next operation, because waking them for each one is slow."""


@contextmanager
def as_a_worker() -> Iterator[None]:
    """Enclose all that a worker's process does, with its import of torch."""
    os.environ.update(IDLE_THREADS | os.environ | VARIABLES)
    # The libraries' imports make millions of objects that last. Looking for cycles among them costs seconds.
    gc.set_threshold(100_000, 20, 100)
    try:
        yield
    finally:
        gc.freeze()  # So does the last collection, at exit.


def settle_job(stages: Sequence[Stage], progress: Reporter) -> None:
    """Set up the process from which the job's children are forked. It may start again, with another Python."""
    if not (stages := [stage for stage in stages if stage.runtime and stage.state() == "todo"]):
        return
    if stages[0].image:
        host_variables.drop_those_that_fail_here()
    trainings = [stage for stage in stages if isinstance(stage, TrainStage)]
    for stage in trainings:
        os.environ.update(BACKENDS[stage.recipe.backend].variables(stage.recipe.runtime.device, not stage.ray_address))
    lock = None if stages[0].image else stages[0].venv
    if lock not in (None, os.environ.get(MOVED)):
        _start_again_in(str(lock), progress)
    if trainings and all(map(can_share_imports, stages)):
        _import_for_the_children(stages)


def settle_child(stages: Sequence[Stage], progress: Reporter) -> None:
    """Set up the process that is about to run these stages."""
    # trl 1.20 would silence vLLM, which tells the stage's log what its start took and how it used the card.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO")
    lease_gpus(stages[0].gpus, progress.say)
    _hide_unused_libraries(stages)


def _start_again_in(lock: str, progress: Reporter) -> None:
    locks.create(lock, progress.say)
    python = str(locks.python_of(lock))
    variables = {**os.environ, **locks.variables(), MOVED: lock}
    os.execve(python, [python, "-P", "-m", "tuneproof.workers", *sys.argv[1:]], variables)


def _import_for_the_children(stages: Sequence[Stage]) -> None:
    """Import, and compute nothing: OpenMP would hang in the children. What fails here fails again in a child."""
    _hide_unused_libraries(stages)
    with suppress(Exception), output_to(Path(os.devnull)):
        for stage in stages:
            is_as_planned(stage.worker, stage.recipe)  # The identities are cached, as of the code that is imported.
            importlib.import_module(stage.worker)
    gc.freeze()  # A child's collections would touch, and so copy, every page.


def _hide_unused_libraries(stages: Sequence[Stage]) -> None:
    # FlashInfer needs nvcc, so the workers' locks leave it out. tuneproof's own environment may have it.
    for name in {"flashinfer", *OPTIONAL_LIBRARIES.intersection(*map(unused_libraries, stages))}:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Python then takes it for not installed.
