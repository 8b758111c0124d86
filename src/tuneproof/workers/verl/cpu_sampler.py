"""verl's rollout engine on a CPU: a Ray actor that samples with transformers, and the two classes that verl calls."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ray
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from tuneproof.stages.recipes import Runtime
from tuneproof.workers.models.loading import load_base
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.sampling.samplers import LocalSampler, decode_plainly

GATHERING_SECONDS = 0.05
"""Requests come one by one. They are taken as a batch once none has come for this long."""


class CpuServer:
    """An actor that answers as verl's vLLM server does, for a policy or for a teacher."""

    def __init__(self, folder: str, dtype: str) -> None:
        precision: Any = "bf16" if dtype == "bfloat16" else "fp32"
        runtime = Runtime(device="cpu", precision=precision, gpus=0, fast_path=False, software={})
        self._model = load_base(Path(folder), runtime, Renderer.load(Path(folder)))
        self._step = 0
        self._waiting: list[tuple[TokenRow, Completion]] = []
        self._batch: asyncio.Task[None] | None = None

    async def update(self, tensors: dict[str, torch.Tensor], config: dict[str, Any], step: int) -> None:
        if not hasattr(self._model, "peft_config"):
            self._model = get_peft_model(self._model, LoraConfig(**config)).eval()
        set_peft_model_state_dict(self._model, tensors)
        self._step = step

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
        if "prompt_logprobs" in sampling_params:
            return TokenOutput(token_ids=[], extra_fields=self._prompt_log_probs(prompt_ids))
        rules = DecodingRules(sampling_params["max_tokens"], sampling_params["stop_token_ids"])
        completion = Completion(rules, sampling_params["temperature"], sampling_params["seed"])
        self._waiting.append((TokenRow(prompt_ids), completion))
        self._batch = self._batch or asyncio.create_task(self._sample_batch())
        await self._batch
        extra = {"global_steps": self._step}
        return TokenOutput(token_ids=completion.ids, log_probs=completion.log_probs, extra_fields=extra)

    async def _sample_batch(self) -> None:
        count = 0
        while count < len(self._waiting):
            count = len(self._waiting)
            await asyncio.sleep(GATHERING_SECONDS)
        prompts, completions = zip(*self._waiting, strict=True)
        self._waiting, self._batch = [], None
        LocalSampler(self._model, decode_plainly).complete(prompts, completions, lambda: None)

    @torch.no_grad()
    def _prompt_log_probs(self, ids: list[int]) -> dict[str, Any]:
        """Return the prompt's log-probs as verl wants them: row i is about token i + 1, and the last row is filler."""
        log_probs = plain_log_probs(self._model, [TokenRow.ending(ids, len(ids) - 1)]).tolist()
        return {
            "prompt_ids": [[token] for token in [*ids[1:], 0]],
            "prompt_logprobs": [[log_prob] for log_prob in [*log_probs, 0.0]],
        }


def _server_name(rank: int, suffix: str = "") -> str:
    return f"tuneproof_sampler_{rank}{suffix}"


async def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class CpuReplica(RolloutReplica):
    """Starts a server. With no GPU memory to hand back and forth, it never sleeps."""

    wake_up = sleep = abort_all_requests = resume_generation = _nothing
    clear_kv_cache = release_kv_cache = resume_kv_cache = start_profile = stop_profile = _nothing

    async def init_colocated(self, resource_pool: Any) -> None:
        """Start a teacher's server. verl would also start a process to hold its GPU."""
        await self.launch_servers()

    async def launch_servers(self) -> None:
        name = _server_name(self.replica_rank, self.name_suffix)
        server = ray.remote(CpuServer).options(name=name, num_cpus=0).remote(self.model_config.path, self.config.dtype)
        self.servers = [server]
        self._server_handle, self._server_address = server, name


class CpuRollout(BaseRollout):
    """Lives in each rank, and hands the adapter to that rank's server."""

    resume = release = _nothing

    async def update_weights(self, weights: Iterable[tuple[str, torch.Tensor]], **details: Any) -> None:
        server = ray.get_actor(_server_name(torch.distributed.get_rank()))
        await server.update.remote(dict(weights), details["peft_config"], details["global_steps"])
