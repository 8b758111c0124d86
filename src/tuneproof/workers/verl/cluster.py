"""Starts or joins the Ray cluster of one run, and lets the driver call the engines in its ranks."""

import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import dropwhile
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray
from filelock import FileLock, Timeout
from ray._raylet import AuthenticationTokenLoader
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

from tuneproof.errors import InputError
from tuneproof.runtime import locks
from tuneproof.runtime.devices import card_bytes
from tuneproof.stages.stage import TrainStage
from tuneproof.storage import digest
from tuneproof.workers.contract import Reporter
from tuneproof.workers.verl import private_sockets

CPUS_PER_RANK = 10
"""verl's SFT trainer reserves this many. They are a count in Ray, not cores."""
OBJECT_STORE_BYTES = 2**30
HANDED_ON = ("VERL_", "HF_", "VLLM_", "PYTHONPATH", "DO_NOT_TRACK", "RAY_USAGE", "OMP_WAIT_POLICY", "GOMP_")
"""Variables with these prefixes reach Ray's processes, except for access tokens."""


@contextmanager
def ray_cluster(stage: TrainStage, progress: Reporter) -> Iterator[None]:
    """Join the cluster at the stage's address, or start one that ends with the run."""
    with ExitStack() as stack:
        if address := stage.ray_address:  # A cluster has one queue of rollouts, which two runs would mix up.
            lock = FileLock(locks.root() / f"ray-{digest(address)[:12]}.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                progress.say("waiting for another run on the Ray cluster")
                stack.enter_context(lock)
        layout = stage.recipe.layout
        gpus = layout.ranks + layout.teachers
        # This is in /tmp whatever TMPDIR says, because the paths of Ray's sockets must be short.
        scratch = stack.enter_context(TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True))
        resources = {"num_gpus": gpus, "num_cpus": CPUS_PER_RANK * gpus + 4, "object_store_memory": OBJECT_STORE_BYTES}
        # Ray 2.61 opens its own folder to everyone, so that lies within ours.
        options = {} if address else {**resources, "include_dashboard": False, "_temp_dir": f"{scratch}/r"}
        runtime_env = _runtime_env(layout.ranks)
        if not address:
            stack.enter_context(_for_this_run_alone(scratch))
            runtime_env["worker_process_setup_hook"] = f"{private_sockets.__name__}.move_zeromq"
        our_handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address or "local", runtime_env=runtime_env, **options)
        except ConnectionError as error:
            message = f"ray_address: no cluster answers at {address} ({error}). Start it, or correct this."
            raise InputError(message) from None
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, our_handler)  # Ray has installed its own.
        if (total := ray.cluster_resources().get("GPU", 0)) < gpus:
            raise InputError(f"ray_address: the cluster has {total:g} GPUs, and the run needs {gpus}. Lower `gpus`.")
        try:
            yield
        except ray.exceptions.RayTaskError as error:  # Its first line, which is what a user is shown, names an actor.
            cause = error.traceback_str[error.traceback_str.rfind("\n  File ") :].splitlines()[1:]
            raise RuntimeError(" ".join(map(str.strip, dropwhile(lambda line: line[:1] == " ", cause)))) from error


@contextmanager
def _for_this_run_alone(folder: str) -> Iterator[None]:
    """Give the cluster a new token, and a private folder for its other sockets. Its processes inherit both."""
    variables = {"RAY_AUTH_TOKEN": secrets.token_hex(), private_sockets.FOLDER: folder, "VLLM_RPC_BASE_PATH": folder}
    # Ray 2.61 starts its API server even without a dashboard, where all it does is query cloud metadata addresses.
    with patch.dict(os.environ, variables), patch("ray._private.node.Node.start_api_server"):
        AuthenticationTokenLoader.instance().reset_cache()  # It may hold the token of this process's last cluster.
        yield


def _runtime_env(ranks: int) -> dict[str, Any]:
    """Return the environment for Ray's processes, and remove from our own what Ray or verl would refuse."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):  # Ray would refuse to count more "GPU"s than it names.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):  # Slurm sets these too, and verl refuses them.
        os.environ.pop(name, None)
    runtime_env = get_ppo_ray_runtime_env() | {"py_executable": sys.executable}
    runtime_env["env_vars"] |= {
        key: value for key, value in os.environ.items() if key.startswith(HANDED_ON) and "TOKEN" not in key
    }
    # Ray would give each of its processes one thread.
    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
    runtime_env["env_vars"] |= {"TRANSFER_QUEUE_ENABLE": "1", "OMP_NUM_THREADS": str(max(1, threads // ranks))}
    return runtime_env


def cluster_card_bytes() -> int | None:
    """Return the memory of one of the cluster's cards, which need not be on this machine."""
    return ray.get(ray.remote(num_gpus=1)(card_bytes).remote())


def cpu_seconds(actors: Sequence[Any]) -> float:
    """Return the CPU time of this process and these actors. Ray's own processes poll, and so are left out."""
    theirs = ray.get([actor.__ray_call__.remote(lambda _: time.process_time()) for actor in actors])
    return time.process_time() + sum(theirs)


def call_engines(group: Any, method: str, *arguments: Any, role: str = "language_model") -> list[Any]:
    """Call a method of the engine with that role on every rank of a worker group, and return each rank's result."""

    def call(worker: Any) -> Any:
        from tuneproof.workers.verl.engine import ENGINES

        return getattr(ENGINES[role], method)(*arguments)

    return ray.get([worker.__ray_call__.remote(call) for worker in group.workers])
