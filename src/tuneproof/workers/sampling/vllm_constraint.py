"""Applies a task's constraint inside vLLM's sampler. `VllmSampler` hands the processor to vLLM.

vLLM 0.30's own structured output masks the logits before it takes log-probs, and knows only the tokenizer's EOS. But a
trainer needs the log-probs from before the mask, and the task's stop tokens end a reply. So each token is chosen here,
exactly as our own sampler chooses it, and vLLM is left no other.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor, process_dict_updates

from tuneproof.workers.sampling.completions import next_tokens


class ConstraintProcessor(LogitsProcessor):
    """Acts on each request that has a `completion` in its `extra_args`, and leaves a `choice` beside that.

    The completion takes the choice only once vLLM returns the token, because vLLM also samples, and discards, a token
    after each part of a prompt that it reads in several.
    """

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._requests: dict[int, dict[str, Any]] = {}
        """The `extra_args` by their row in vLLM's batch."""

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._requests, batch_update, lambda settings, *_: settings.extra_args)

    def apply(self, logits: Tensor) -> Tensor:
        if rows := list(self._requests):
            choices = next_tokens([request["completion"] for request in self._requests.values()], logits, rows)
            for request, choice in zip(self._requests.values(), choices, strict=True):
                request["choice"] = choice
            logits[rows] = -torch.inf
            logits[rows, [choice.token for choice in choices]] = 0.0
        return logits
