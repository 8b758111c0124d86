"""What verl imports first in each of its processes, through VERL_USE_EXTERNAL_MODULES."""

import os

from tuneproof.runtime.verl_variables import RUN_VARIABLE

SAMPLER = "transformers"
"""The rollout engine's name on a CPU."""


def _use_the_cpu() -> None:
    import torch.distributed

    from tuneproof.workers.verl import cpu_platform  # noqa: F401

    # isort: split
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    def replica() -> type:
        from tuneproof.workers.verl.cpu_sampler import Replica

        return Replica

    RolloutReplicaRegistry.register(SAMPLER, replica)
    # verl 0.9.1 has no public way to add to this one.
    _ROLLOUT_REGISTRY[SAMPLER, "async"] = "tuneproof.workers.verl.cpu_sampler.CpuRollout"
    if _is_a_rank() and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")  # verl would ask for "cpu:gloo,cpu:gloo", which torch refuses.


def _is_a_rank() -> bool:
    return os.environ.get("WG_BACKEND") == "ray"


def _name_the_job() -> None:
    """verl 0.9.1 names its weight-sync socket in /tmp by Ray's job id, which is the same on every new cluster."""
    from ray.runtime_context import RuntimeContext

    own = RuntimeContext.get_job_id
    RuntimeContext.get_job_id = lambda context: f"{own(context)}{os.environ.get(RUN_VARIABLE, '')}"


_name_the_job()
if os.environ.get("VERL_PLATFORM") == "cpu":
    _use_the_cpu()
if _is_a_rank():
    from tuneproof.workers.verl import (
        critic,  # noqa: F401
        engine,  # noqa: F401
    )
