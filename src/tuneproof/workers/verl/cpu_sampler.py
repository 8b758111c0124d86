"""The two ends by which verl reaches a rollout engine, for the one in `cpu_server`."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from tuneproof.workers.verl.cpu_server import CpuServer


def _name(rank: int, suffix: str = "") -> str:
    return f"tuneproof_sampler_{rank}{suffix}"


async def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Replica(RolloutReplica):
    """Starts a server. With no GPU memory to hand back and forth, it never sleeps."""

    wake_up = sleep = abort_all_requests = resume_generation = _nothing
    clear_kv_cache = release_kv_cache = resume_kv_cache = start_profile = stop_profile = _nothing

    async def init_colocated(self, resource_pool: Any) -> None:
        """For a teacher. verl would also start a process to hold its GPU."""
        await self.launch_servers()

    async def launch_servers(self) -> None:
        name = _name(self.replica_rank, self.name_suffix)
        server = ray.remote(CpuServer).options(name=name, num_cpus=0).remote(self.model_config.path, self.config.dtype)
        self.servers, self._server_handle, self._server_address = [server], server, name


class CpuRollout(BaseRollout):
    """In each rank: hands the adapter to that rank's server."""

    resume = release = _nothing

    async def update_weights(self, weights: Iterable[tuple[str, torch.Tensor]], **details: Any) -> None:
        server = ray.get_actor(_name(torch.distributed.get_rank()))
        await server.update.remote(dict(weights), details["peft_config"], details["global_steps"])
