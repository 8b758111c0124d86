"""Loads models and adapters, the same way for training and for evaluation."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tuneproof.errors import InputError
from tuneproof.proof.weights import TENSORS
from tuneproof.stages.recipes import Runtime
from tuneproof.workers.models.rendering import Renderer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DROPOUT_SUFFIXES = ("dropout", "pdrop", "layerdrop", "dropout_prob")


def load_base(folder: Path, runtime: Runtime, renderer: Renderer) -> Any:
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            'torch sees no GPU here. Install its CUDA build, or set `device = "cpu"` in the pipeline file.'
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for name in dropouts(config):
        setattr(config.get_text_config(), name, 0.0)
    model = model_class(config, runtime.vision).from_pretrained(
        folder, config=config, dtype=DTYPES[runtime.precision], trust_remote_code=False, use_safetensors=True
    )
    # A model's own generation config would otherwise add its top-k or repetition penalty to the recipe's settings.
    model.generation_config = GenerationConfig(
        eos_token_id=renderer.stop_ids, pad_token_id=renderer.tokenizer.pad_token_id
    )
    return model.to(runtime.device).eval().requires_grad_(False)


def dropouts(config: Any) -> list[str]:
    """Return the config keys to set to 0. With dropout, the trained policy would not be the one that sampled."""
    values = config.get_text_config().to_dict()
    return [name for name, value in values.items() if isinstance(value, float) and name.endswith(DROPOUT_SUFFIXES)]


def model_class(config: Any, vision: bool) -> Any:
    """Return the Auto class to load with. Only some vision models have a class for their text alone."""
    has_text_class = type(config) in AutoModelForCausalLM._model_mapping or not hasattr(config, "vision_config")
    return AutoModelForCausalLM if has_text_class and not vision else AutoModelForImageTextToText


def load_adapter(base: Any, folder: Path, trainable: bool = False) -> Any:
    return PeftModel.from_pretrained(base, folder, is_trainable=trainable, torch_device=str(base.device))


def bare_twin(model: Any) -> Any:
    """Return a copy of a PEFT model without its adapter. It shares the frozen weights, so they take no more memory."""
    frozen = {id(tensor): tensor for name, tensor in model.named_parameters() if "lora_" not in name}
    return copy.deepcopy(model, frozen).unload()


def without_peft(model: Any) -> Any:
    """Return the transformers model inside a PEFT model. Its layers still apply the adapter."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def autocast(model: Any) -> AbstractContextManager[Any]:
    dtype = model.get_input_embeddings().weight.dtype
    return torch.autocast(model.device.type, dtype=torch.bfloat16, enabled=dtype == torch.bfloat16)


def context_length(config: Any) -> float:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or float("inf")


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Turn off gradients, dropout, and activation checkpointing, which would drop the key-value cache."""
    # Not `eval()` and `train()`, which take longer than a pass over a short prompt.
    training = [module for module in model.modules() if module.training]
    for module in training:
        vars(module)["training"] = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            vars(module)["training"] = True


def save_adapter(model: Any, folder: Path) -> None:
    """Save the active adapter alone, in PEFT's layout, with the same bytes for the same weights."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    name = model.active_adapter
    parameters = {key: value.detach() for key, value in model.named_parameters()}
    tensors = get_peft_model_state_dict(model, parameters, adapter_name=name, save_embedding_layers=False)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / TENSORS, {"format": "pt"})
    config = copy.copy(model.peft_config[name])
    config.inference_mode = True
    if isinstance(config.target_modules, set):
        config.target_modules = sorted(config.target_modules)
    config.save_pretrained(folder)
