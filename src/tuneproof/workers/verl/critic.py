"""verl's value engine, as the frozen base with an adapter of its own and a head that starts at zero."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForTokenClassification, set_seed
from transformers.modeling_layers import GenericForTokenClassification
from transformers.pytorch_utils import Conv1D
from verl.utils import model as loading
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead

from tuneproof.runtime.verl_variables import VENDOR
from tuneproof.workers.verl.engine import Shared


def _class_for(config: Any) -> Any:
    """transformers has none for some architectures, such as Granite and OLMo. It makes most others in this way."""
    if type(config) in AutoModelForTokenClassification._model_mapping:
        return AutoModelForTokenClassification
    family = AutoModel._model_mapping[type(config)].__base__
    return type("Critic", (GenericForTokenClassification, family), {"__module__": family.__module__})


def _load(local_path: str, torch_dtype: torch.dtype, model_config: Any, trust_remote_code: bool) -> Any:
    """verl 0.9.1's own loader insists on flash-attn, and leaves the head to chance."""
    model = _class_for(model_config).from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, attn_implementation="sdpa", trust_remote_code=False
    )
    for name, parameter in model.named_parameters():
        if not name.startswith(f"{model.base_model_prefix}."):
            torch.nn.init.zeros_(parameter)
    return model


loading.load_valuehead_model = _load


@EngineRegistry.register(model_type="value_model", backend="fsdp2", device="cuda", vendor=VENDOR)
class CriticEngine(Shared, FSDPEngineWithValueHead):
    role = "value_model"

    def _build_lora_module(self, module: Any) -> Any:
        """On the head too, where one output makes LoRA a whole linear layer. So a checkpoint holds adapters only."""
        layers = [name for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
        self._head, config = layers[-1], self.model_config
        module.enable_input_require_grads()
        set_seed(self.engine_config.seed)
        return get_peft_model(
            module, LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=layers)
        )

    def head_change(self) -> float:
        """The norm of the head's LoRA-B, which was zero at the start of the run."""
        self._reshard()
        parameter = self.module.get_submodule(f"base_model.model.{self._head}").lora_B["default"].weight
        return parameter.detach().full_tensor().norm().item()
