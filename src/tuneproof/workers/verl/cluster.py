"""The Ray cluster of one run, and the calls to its ranks."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from filelock import FileLock, Timeout
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

from tuneproof.errors import InputError
from tuneproof.runtime import locks
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import GpuLayout, TrainRecipe
from tuneproof.storage import digest
from tuneproof.workers.contract import Reporter

CPUS_PER_RANK = 10
"""What verl's SFT trainer reserves. They are a count, not cores."""
OBJECT_STORE_BYTES = 2**30
HANDED_ON = ("VERL_", "HF_", "VLLM_", "PYTHONPATH", "DO_NOT_TRACK", "RAY_USAGE")
SECRET = "TOKEN"


@contextmanager
def cluster(job: Job[TrainRecipe], progress: Reporter) -> Iterator[None]:
    """Joins the cluster at the job's address, or starts one that ends with the run."""
    with ExitStack() as stack:
        if job.ray_address:  # A cluster has one queue of rollouts, which two runs would mix up.
            lock = FileLock(locks.root() / f"ray-{digest(job.ray_address)[:12]}.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                progress.say("waiting for another run on the Ray cluster")
                stack.enter_context(lock)
        stack.enter_context(_connected(job.ray_address, job.recipe.layout))
        yield


@contextmanager
def _connected(address: str | None, layout: GpuLayout) -> Iterator[None]:
    places, on_stop = layout.ranks + layout.teachers, signal.getsignal(signal.SIGTERM)
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):  # Ray would refuse to count more "GPU"s than it names.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):  # Slurm sets these too, and verl refuses them.
        os.environ.pop(name, None)
    environment = get_ppo_ray_runtime_env() | {"py_executable": sys.executable}
    environment["env_vars"] |= {
        key: value for key, value in os.environ.items() if key.startswith(HANDED_ON) and SECRET not in key
    }
    # Ray would give each of its processes one thread.
    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
    environment["env_vars"] |= {"TRANSFER_QUEUE_ENABLE": "1", "OMP_NUM_THREADS": str(max(1, threads // layout.ranks))}
    # In /tmp whatever TMPDIR says, because the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        own = {"num_gpus": places, "num_cpus": CPUS_PER_RANK * places + 4, "object_store_memory": OBJECT_STORE_BYTES}
        own_options = {} if address else {**own, "include_dashboard": False, "_temp_dir": scratch}
        try:
            ray.init(address or "local", runtime_env=environment, **own_options)
        except ConnectionError as error:
            raise InputError(
                f"ray_address: no cluster answers at {address} ({error}). Start it, or correct this."
            ) from None
        signal.signal(signal.SIGTERM, on_stop)
        try:
            if (found := ray.cluster_resources().get("GPU", 0)) < places:
                raise InputError(
                    f"ray_address: the cluster has {found:g} GPUs, and the run needs {places}. Lower `gpus`."
                )
            yield
        finally:
            ray.shutdown()


def ask(group: Any, method: str, *arguments: Any, engine: str = "language_model") -> list[Any]:
    """Calls a method of an engine on every rank of a worker group."""

    def call(worker: Any) -> Any:
        from tuneproof.workers.verl.engine import ENGINES

        return getattr(ENGINES[engine], method)(*arguments)

    return ray.get([worker.__ray_call__.remote(call) for worker in group.workers])
