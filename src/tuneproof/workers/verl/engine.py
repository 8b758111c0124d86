"""verl's FSDP engines in each rank, with what a recipe needs beyond their settings and what the proof asks of them."""

import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import (
    AutoModel,
    AutoModelForTokenClassification,
    PreTrainedModel,
    get_scheduler,
    set_seed,
)
from transformers.modeling_layers import GenericForTokenClassification
from transformers.pytorch_utils import Conv1D
from verl.utils import model as verl_loading
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead

from tuneproof.methods.spec import SCHEDULES
from tuneproof.proof.evidence import Probed
from tuneproof.runtime.verl_variables import VENDOR
from tuneproof.workers.models.loading import avoid_cudnn_attention, dropouts, model_class
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.training.policy import base_checksum, rounding_otherwise
from tuneproof.workers.training.schedules import scheduler_of
from tuneproof.workers.verl import ulysses  # noqa: F401  It registers its attention.

ENGINES: dict[str, Any] = {}
"""The engines of this rank by role, for `cluster.call_engines`."""


class RecipeEngine(FSDPEngineWithLMHead):
    """What the policy's engine and the critic's both need."""

    role: str

    def initialize(self) -> None:
        super().initialize()
        ENGINES[self.role] = self

    def _build_module(self) -> Any:
        """Make verl 0.9.1 load the very model that trl trains and that the evaluation runs."""
        avoid_cudnn_attention()
        config = self.model_config.hf_config
        for name in dropouts(config):
            setattr(config.get_text_config(), name, 0.0)
        with (
            patch.object(verl_loading, "get_hf_auto_model_class", lambda hf_config: model_class(hf_config, False)),
            patch.object(verl_loading, "load_valuehead_model", _load_value_model),
            # It would give some families forward passes of its own, which are for images and for flash-attn.
            patch.object(transformer_impl, "apply_monkey_patch", lambda **_: None),
            # It would cast the loaded model once more, and so round the rotary frequencies to bf16 as well.
            patch.object(PreTrainedModel, "to", lambda model, *_, **__: model),
        ):
            return super()._build_module()

    def _build_lr_scheduler(self, optimizer: Any) -> Any:
        """Use transformers' schedules, as trl does. verl 0.9.1 has no linear one: see `optimizer_settings`."""
        config = self.optimizer_config
        steps, warmup_steps = config.total_training_steps, config.lr_warmup_steps
        name, arguments = scheduler_of(SCHEDULES[int(config.num_cycles)], steps, warmup_steps)
        return get_scheduler(name, optimizer, warmup_steps, steps, arguments)

    def _reshard(self) -> None:
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def forward_backward_batch(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Raise the token budget to the longest row, or verl would stop. A tool makes rows of any length."""
        longest = int(data["input_ids"].offsets().diff().max())
        tensordict_utils.assign_non_tensor(data, max_token_len_per_gpu=max(data["max_token_len_per_gpu"], longest))
        return super().forward_backward_batch(data, *args, **kwargs)


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cuda", vendor=VENDOR)
class PolicyEngine(RecipeEngine):
    role = "language_model"

    def initialize(self) -> None:
        super().initialize()
        self.is_muted = False
        self._trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        # This is copied before any checkpoint is loaded, so that it is the run's start after a resume too.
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
        for parameter, stored in zip(self._trainable, self._start, strict=True):
            current = parameter.detach().clone()
            parameter.copy_(stored)
            stored.copy_(current)

    def forward_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, output = super().forward_step(*args, **kwargs)
        return (loss * 0, output | {"loss": 0.0}) if self.is_muted else (loss, output)

    # The driver calls the following on every rank at once.

    def mute(self, is_muted: bool) -> None:
        """Make the loss 0, for a batch in which no token carries any. verl fails unless it is given some tokens."""
        self.is_muted = is_muted

    def applied_rates(self) -> list[float]:
        """Return the learning rate of each optimizer step since the last call."""
        rates, self._rates = self._rates, []
        return rates

    def trainable_tensors(self) -> int:
        return len(self._trainable)

    def checksum(self) -> str:
        self._reshard()
        return base_checksum(self.module)

    def adapter(self) -> dict[str, Tensor]:
        """Return the adapter's tensors at full precision, on rank 0. verl's own merger would round them to bf16."""
        self._reshard()
        tensors = dict(self.get_per_tensor_param(base_sync_done=True)[0])
        return tensors if self.rank == 0 else {}

    @torch.no_grad()
    def probe(self, rows: Sequence[TokenRow], version: Probed, temperature: float) -> list[float]:
        versions = {
            "current": nullcontext,
            "start": self.disable_adapter,
            "base": super().disable_adapter,
            "rounded": lambda: rounding_otherwise(self.module),
        }
        is_fp32 = self._autocast_dtype == torch.float32
        values = []
        self.module.eval()
        with versions[version](), torch.autocast(get_device_name(), self._autocast_dtype, enabled=not is_fp32):
            for row in rows:
                ids = torch.tensor([row.context], device=get_device_id())
                logits = self.module(input_ids=ids, use_cache=False).logits[
                    0, [position - 1 for position in row.scored]
                ]
                log_probs = (logits.float() / temperature).log_softmax(-1)
                values += log_probs[range(len(log_probs)), row.scored_ids].tolist()
            self._reshard()
        return values

    def peak_memory(self) -> int:
        if get_device_name() == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10


@EngineRegistry.register(model_type="value_model", backend="fsdp2", device="cuda", vendor=VENDOR)
class CriticEngine(RecipeEngine, FSDPEngineWithValueHead):
    """PPO's critic is the frozen base with an adapter of its own, and a head that starts at zero."""

    role = "value_model"

    def _build_lora_module(self, module: Any) -> Any:
        """Adapt the head too, where one output makes LoRA a whole linear layer. So checkpoints hold adapters only."""
        layers = [name for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
        self._head = layers[-1]
        module.enable_input_require_grads()
        set_seed(self.engine_config.seed)
        lora_rank, alpha = self.model_config.lora_rank, self.model_config.lora_alpha
        return get_peft_model(module, LoraConfig(r=lora_rank, lora_alpha=alpha, target_modules=layers))

    def head_change(self) -> float:
        """Return the norm of the head's LoRA-B, which was zero at the start of the run."""
        self._reshard()
        parameter = self.module.get_submodule(f"base_model.model.{self._head}").lora_B["default"].weight
        return parameter.detach().full_tensor().norm().item()


def _critic_class(config: Any) -> Any:
    """Return a token classifier. transformers has none for Granite or OLMo, and makes most others in this way."""
    if type(config) in AutoModelForTokenClassification._model_mapping:
        return AutoModelForTokenClassification
    family = AutoModel._model_mapping[type(config)].__base__
    return type("Critic", (GenericForTokenClassification, family), {"__module__": family.__module__})


def _load_value_model(local_path: str, torch_dtype: torch.dtype, model_config: Any, trust_remote_code: bool) -> Any:
    """verl 0.9.1's own loader insists on flash-attn, and leaves the head to chance."""
    model = _critic_class(model_config).from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, trust_remote_code=False
    )
    for name, parameter in model.named_parameters():
        if not name.startswith(f"{model.base_model_prefix}."):
            torch.nn.init.zeros_(parameter)
    return model
