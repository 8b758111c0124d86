"""Loads models and adapters, the same way for training and for evaluation."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Embedding, Linear
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig, Mxfp4Config
from transformers.pytorch_utils import Conv1D

from tuneproof.errors import InputError
from tuneproof.proof.weights import LORA_KEY, TENSORS
from tuneproof.runtime.model_files import MXFP4, SAVE_AGAIN, stored_quantization
from tuneproof.stages.recipes import Runtime
from tuneproof.workers.models.nf4 import forbid_repacking, nf4_config
from tuneproof.workers.models.rendering import Renderer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DROPOUT_SUFFIXES = ("dropout", "pdrop", "layerdrop", "dropout_prob")
TEXT_CLASS_LAYERS = "model.layers"
EXPERTS = "experts"
ROUTERS = {"router", "gate", "shared_expert_gate"}


def load_base(folder: Path, runtime: Runtime, renderer: Renderer) -> Any:
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            'torch sees no GPU here. Install its CUDA build, or set `device = "cpu"` in the pipeline file.'
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for name in dropouts(config):
        setattr(config.get_text_config(), name, 0.0)
    model = load_weights(folder, config, runtime)
    # A model's own generation config would otherwise add its top-k or repetition penalty to the recipe's settings.
    model.generation_config = GenerationConfig(
        eos_token_id=renderer.stop_ids, pad_token_id=renderer.tokenizer.pad_token_id
    )
    return model


def load_weights(folder: Path, config: Any, runtime: Runtime) -> Any:
    """Return the frozen model, on the runtime's device, and in its precision and quantization."""
    dtype = DTYPES[runtime.precision]
    options: dict[str, Any] = {}
    if runtime.quantization:
        options = {"quantization_config": nf4_config(dtype), "device_map": runtime.device}
    elif stored_quantization(config.to_dict()) == MXFP4:  # Its kernels have no backward pass.
        options = {"quantization_config": Mxfp4Config(dequantize=True)}
    model = load_whole(model_class(config, runtime.vision), folder, config=config, dtype=dtype, **options)
    forbid_repacking(model)
    return model.to(runtime.device).eval().requires_grad_(False)


def load_whole(loader: Any, folder: Path, **options: Any) -> Any:
    """Call `loader.from_pretrained`, but refuse a model in which transformers would leave weights at random."""
    avoid_cudnn_attention()
    model, report = loader.from_pretrained(
        folder,
        trust_remote_code=False,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    if mismatched := report["mismatched_keys"]:
        name, stored, wanted = min(mismatched)
        raise InputError(f"{folder}: {name} is {list(stored)}, but config.json asks for {list(wanted)}. {SAVE_AGAIN}")
    if missing := report["missing_keys"]:
        lacks = f"its weights lack {len(missing)} of the tensors of {type(model).__name__}, such as {min(missing)}"
        instead = f", and have others, such as {min(report['unexpected_keys'])}" if report["unexpected_keys"] else ""
        raise InputError(f"{folder}: {lacks}{instead}. {SAVE_AGAIN}")
    return model


def avoid_cudnn_attention() -> None:
    """Leave this process the flash, memory-efficient and plain kernels of attention.

    torch 2.11 to 2.13 prefer cuDNN's on an H100 or later. With a mask, its gradient is NaN at some lengths
    (pytorch 196678), and it plans again for each new length.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def dropouts(config: Any) -> list[str]:
    """Return the config keys to set to 0. With dropout, the trained policy would not be the one that sampled."""
    values = config.get_text_config().to_dict()
    return [name for name, value in values.items() if isinstance(value, float) and name.endswith(DROPOUT_SUFFIXES)]


def model_class(config: Any, vision: bool) -> Any:
    """Return the Auto class that gives the class which the checkpoint declares, even for a task without images.

    An adapter's keys are the names of that class's layers, and those are the names that vLLM and verl look for.
    """
    declares_text_class = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if declares_text_class and type(config) in AutoModelForCausalLM._model_mapping and not vision:
        return AutoModelForCausalLM
    reads_images = vision or type(config) in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if reads_images else AutoModelForCausalLM


def has_experts(model: Any) -> bool:
    return any(name.endswith(f".{EXPERTS}") for name, _ in model.named_modules())


def linear_layers(base: Any) -> dict[str, Any]:
    """Return the layers that peft's "all-linear" stands for."""
    head = base.get_output_embeddings()
    return {
        name: layer for name, layer in base.named_modules() if isinstance(layer, Linear | Conv1D) and layer is not head
    }


def adaptable_layers(base: Any) -> list[str]:
    """Return the layers that all text passes through. In a vision tower or an idle expert, LoRA could never move."""
    decoder, frozen = set(base.get_decoder().modules()), {EXPERTS, *ROUTERS} if has_experts(base) else set()
    return [
        name for name, layer in linear_layers(base).items() if layer in decoder and frozen.isdisjoint(name.split("."))
    ]


def load_adapter(base: Any, folder: Path, trainable: bool = False) -> Any:
    """Put a saved adapter on `base`. It is an error if a key fits no layer, or an adapted layer has no key."""
    config, layers = PeftConfig.from_pretrained(folder), dict(base.named_modules())
    with safe_open(folder / TENSORS, "pt") as tensors:
        adapted = {key["module"] for key in map(LORA_KEY.fullmatch, tensors.keys()) if key}
    renaming = None
    if any(name.startswith(TEXT_CLASS_LAYERS) for name in adapted) and TEXT_CLASS_LAYERS not in layers:
        # It was trained through the class for the model's text alone, as tuneproof once did, and a user's script may.
        decoder = next(name for name, layer in layers.items() if layer is base.get_decoder())
        renaming = {r"^model\.": f"{decoder}."}
        renamed = (re.sub(r"^model\.", f"{decoder}.", name) for name in adapted)
        config.target_modules = {name for name in renamed if isinstance(layers.get(name), Linear | Embedding)}
    with keeping_full_names(config):
        return PeftModel.from_pretrained(
            base,
            folder,
            config=config,
            is_trainable=trainable,
            key_mapping=renaming,
            strict_adapter_check="error",
            torch_device=str(base.device),
        )


@contextmanager
def keeping_full_names(config: Any) -> Iterator[None]:
    """Undo peft 0.22's shortening of a long list of layers to their endings, so that the list is saved as it was.

    Endings would also match in the class for a model's text alone, where peft would only warn that no key fits.
    And when peft loads a mixture of experts, it takes the ending `down_proj` to mean the experts too.
    """
    names = copy.copy(config.target_modules)
    yield
    if not isinstance(names, str):
        config.target_modules = names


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


def save_adapter(model: Any, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Save the active adapter alone, in PEFT's layout, with the same bytes for the same weights."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    name = model.active_adapter
    parameters = {key: value.detach() for key, value in model.named_parameters()}
    tensors = get_peft_model_state_dict(model, parameters, adapter_name=name, save_embedding_layers=False)
    if dtype:
        tensors = _on_the_host(tensors, dtype)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / TENSORS, {"format": "pt"})
    config = copy.copy(model.peft_config[name])
    config.inference_mode = True
    if isinstance(config.target_modules, set):
        config.target_modules = sorted(config.target_modules)
    config.save_pretrained(folder)


def _on_the_host(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Copy them in one piece. safetensors would wait for the card once for each of hundreds."""
    joined = torch.cat([tensor.flatten() for tensor in tensors.values()]).to(dtype).cpu()
    pieces = joined.split([tensor.numel() for tensor in tensors.values()])
    return {key: piece.view(tensor.shape) for (key, tensor), piece in zip(tensors.items(), pieces, strict=True)}
