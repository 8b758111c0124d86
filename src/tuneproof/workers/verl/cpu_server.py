"""A Ray actor that answers as verl's vLLM server does, with transformers on a CPU."""

import asyncio
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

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
    def __init__(self, folder: str, dtype: str) -> None:
        runtime = Runtime(
            device="cpu", precision="bf16" if dtype == "bfloat16" else "fp32", gpus=0, fast_path=False, software={}
        )
        self._model, self._step = load_base(Path(folder), runtime, Renderer.load(Path(folder))), 0
        self._waiting: list[tuple[TokenRow, Completion]] = []
        self._batch: asyncio.Task[None] | None = None

    async def update(self, tensors: dict[str, torch.Tensor], config: dict[str, Any], step: int) -> None:
        if not hasattr(self._model, "peft_config"):
            self._model = get_peft_model(self._model, LoraConfig(**config)).eval()
        set_peft_model_state_dict(self._model, tensors)
        self._step = step

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
        from verl.workers.rollout.replica import TokenOutput

        if "prompt_logprobs" in sampling_params:
            return TokenOutput(token_ids=[], extra_fields=self._as_a_teacher(prompt_ids))
        rules = DecodingRules(sampling_params["max_tokens"], sampling_params["stop_token_ids"])
        completion = Completion(rules, sampling_params["temperature"], sampling_params["seed"])
        self._waiting.append((TokenRow(prompt_ids), completion))
        self._batch = self._batch or asyncio.create_task(self._sample_batch())
        await self._batch
        extra = {"global_steps": self._step}
        return TokenOutput(token_ids=completion.ids, log_probs=completion.log_probs, extra_fields=extra)

    async def _sample_batch(self) -> None:
        count = 0
        while count < (count := len(self._waiting)):
            await asyncio.sleep(GATHERING_SECONDS)
        (prompts, completions), self._waiting, self._batch = zip(*self._waiting, strict=True), [], None
        LocalSampler(self._model, decode_plainly).complete(prompts, completions, lambda: None)

    @torch.no_grad()
    def _as_a_teacher(self, ids: list[int]) -> dict[str, Any]:
        """Row i is about token i + 1, and the last row is filler."""
        log_probs = plain_log_probs(self._model, [TokenRow.ending(ids, len(ids) - 1)]).tolist()
        return {
            "prompt_ids": [[token] for token in [*ids[1:], 0]],
            "prompt_logprobs": [[one] for one in [*log_probs, 0.0]],
        }
