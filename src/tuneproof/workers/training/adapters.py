"""Gives every backend the adapter that a training starts from: its parent's, or a new one from its seed."""

from typing import Any

from peft import LoraConfig, get_peft_model
from torch.nn import Linear
from transformers import set_seed
from transformers.pytorch_utils import Conv1D

from tuneproof.errors import InputError, suggest
from tuneproof.proof.evidence import ADAPTER
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import HubModel, TrainRecipe
from tuneproof.workers.models.loading import load_adapter


def with_starting_adapter(job: Job[TrainRecipe], base: Any) -> Any:
    if parent := job.inputs.get("parent"):
        return load_adapter(base, parent / ADAPTER, trainable=True)
    lora, origin = job.recipe.lora, job.recipe.model
    modules = _target_modules(job, base)
    set_seed(job.recipe.seed)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=modules, task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    if isinstance(origin, HubModel):  # So that the adapter finds its base on any machine.
        model.active_peft_config.base_model_name_or_path = origin.id
        model.active_peft_config.revision = origin.commit
    return model


def _target_modules(job: Job[TrainRecipe], base: Any) -> str | list[str]:
    """Return layers of the text decoder only: no text passes through a vision tower, so its LoRA could never move."""
    decoder, head = set(base.get_decoder().modules()), base.get_output_embeddings()
    linear = {
        name: layer for name, layer in base.named_modules() if isinstance(layer, Linear | Conv1D) and layer is not head
    }
    in_decoder = [name for name, layer in linear.items() if layer in decoder]
    asked = job.recipe.lora.modules
    for wanted in asked or ():
        if not any(f".{name}".endswith(f".{wanted}") for name in in_decoder):
            remedy = suggest(wanted, {name.rpartition(".")[2] for name in in_decoder})
            raise InputError(f"runs.{job.label.run}.lora_modules: the decoder has no linear layer {wanted!r}. {remedy}")
    if len(in_decoder) == len(linear):
        return list(asked) if asked else "all-linear"
    return [name for name in in_decoder if not asked or any(name.endswith(f".{wanted}") for wanted in asked)]
