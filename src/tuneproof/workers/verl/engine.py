"""verl's FSDP engine, in each rank, with what the recipe needs beyond its settings and what the proof asks of it."""

import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import get_linear_schedule_with_warmup
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from tuneproof.runtime.verl_variables import VENDOR
from tuneproof.workers.models.log_probs import probe_rows
from tuneproof.workers.training.event_log import base_checksum
from tuneproof.workers.verl import ulysses  # noqa: F401

ENGINES: dict[str, Any] = {}
"""This rank's, by role."""


class Shared(FSDPEngineWithLMHead):
    """What a policy's engine and a critic's both need."""

    role: str

    def initialize(self) -> None:
        super().initialize()
        ENGINES[self.role] = self

    def _build_lr_scheduler(self, optimizer: Any) -> Any:
        """verl 0.9.1 has no linear schedule, so the translation asks for it as "cosine", the only other name."""
        if self.optimizer_config.lr_scheduler_type == "constant":
            return super()._build_lr_scheduler(optimizer)
        return get_linear_schedule_with_warmup(optimizer, 0, self.optimizer_config.total_training_steps)

    def _reshard(self) -> None:
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def forward_backward_batch(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        """A row that is longer than the token budget would stop verl. How long a tool makes one is not known before."""
        longest = int(data["input_ids"].offsets().diff().max())
        tensordict_utils.assign_non_tensor(data, max_token_len_per_gpu=max(data["max_token_len_per_gpu"], longest))
        return super().forward_backward_batch(data, *args, **kwargs)


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cuda", vendor=VENDOR)
class PolicyEngine(Shared):
    role = "language_model"

    def initialize(self) -> None:
        super().initialize()
        self.is_muted = False
        self._trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        # Before any checkpoint is loaded, so that it is the run's start after a resume too.
        self._start = [parameter.detach().clone() for parameter in self._trainable]
        self._rates: list[float] = []
        self.optimizer.register_step_post_hook(
            lambda optimizer, *_: self._rates.append(optimizer.param_groups[0]["lr"])
        )

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """verl's KL reference would be the bare base. A recipe's is the policy that the run started from."""
        self._swap_with_start()
        try:
            yield
        finally:
            self._swap_with_start()

    @torch.no_grad()
    def _swap_with_start(self) -> None:
        self._reshard()
        for parameter, other in zip(self._trainable, self._start, strict=True):
            held = parameter.detach().clone()
            parameter.copy_(other)
            other.copy_(held)

    def forward_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, output = super().forward_step(*args, **kwargs)
        return (loss * 0, output | {"loss": 0.0}) if self.is_muted else (loss, output)

    # The driver calls the following on every rank at once.

    def mute(self, is_muted: bool) -> None:
        """For a batch in which no token carries loss. verl fails on that, so it is given tokens, and they count 0."""
        self.is_muted = is_muted

    def applied_rates(self) -> list[float]:
        """The learning rate of each optimizer step since the last call."""
        rates, self._rates = self._rates, []
        return rates

    def trainable_tensors(self) -> int:
        return len(self._trainable)

    def checksum(self) -> str:
        self._reshard()
        return base_checksum(self.module)

    def adapter(self) -> dict[str, Tensor]:
        """At full precision. verl's own merger would round it to bf16."""
        self._reshard()
        tensors = dict(self.get_per_tensor_param(base_sync_done=True)[0])
        return tensors if self.rank == 0 else {}

    @torch.no_grad()
    def probe(self, sequences: Sequence[Sequence[int]]) -> list[float]:
        is_exact, values = self._autocast_dtype == torch.float32, []
        self.module.eval()
        for row in probe_rows(sequences):
            with nullcontext() if is_exact else torch.autocast(get_device_name(), self._autocast_dtype):
                logits = self.module(
                    input_ids=torch.tensor([row.context], device=get_device_id()), use_cache=False
                ).logits
            every = logits[0, -len(row.scored) :].float().log_softmax(-1)
            values += every[range(len(every)), row.targets].tolist()
        self._reshard()
        return values

    def peak_memory(self) -> int:
        is_on_gpu = get_device_name() == "cuda"
        return (
            torch.cuda.max_memory_allocated()
            if is_on_gpu
            else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
        )
