"""verl imports this first in each of its processes, through VERL_USE_EXTERNAL_MODULES. It registers our additions."""

import os

from tuneproof.runtime.verl_variables import RUN_VARIABLE
from tuneproof.workers.verl import private_sockets

CPU_SAMPLER = "transformers"
"""The rollout engine's name on a CPU."""
IS_A_RANK = os.environ.get("WG_BACKEND") == "ray"


def _use_the_cpu() -> None:
    import torch.distributed

    from tuneproof.workers.verl import cpu_platform  # noqa: F401  It must register before the rest of verl loads.

    # isort: split
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    def replica() -> type:
        from tuneproof.workers.verl.cpu_sampler import CpuReplica

        return CpuReplica

    RolloutReplicaRegistry.register(CPU_SAMPLER, replica)
    # verl 0.9.1 has no public way to add to this one.
    _ROLLOUT_REGISTRY[CPU_SAMPLER, "async"] = "tuneproof.workers.verl.cpu_sampler.CpuRollout"
    if IS_A_RANK and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")  # verl would ask for "cpu:gloo,cpu:gloo", which torch refuses.


def _make_the_job_id_unique() -> None:
    """verl 0.9.1 names its weight-sync socket in /tmp by Ray's job id, which is the same on every new cluster."""
    from ray.runtime_context import RuntimeContext

    get_job_id = RuntimeContext.get_job_id
    RuntimeContext.get_job_id = lambda context: f"{get_job_id(context)}{os.environ.get(RUN_VARIABLE, '')}"


_make_the_job_id_unique()
private_sockets.move_zeromq()
private_sockets.move_torch_store()
if os.environ.get("VERL_PLATFORM") == "cpu":
    _use_the_cpu()
private_sockets.close_vllms_api()
if IS_A_RANK:
    from tuneproof.workers.verl import engine  # noqa: F401  It registers the engines with verl.
