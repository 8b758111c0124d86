"""Gives every backend the adapter that a training starts from: its parent's, or a new one from its seed."""

from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import set_seed

from tuneproof.errors import InputError, suggest
from tuneproof.proof.evidence import ADAPTER
from tuneproof.stages.recipes import HubModel
from tuneproof.stages.stage import TrainStage
from tuneproof.workers.models.loading import (
    adaptable_layers,
    has_experts,
    keeping_full_names,
    linear_layers,
    load_adapter,
)
from tuneproof.workers.training.plan import TrainingPlan

FROZEN_EXPERTS = "the experts and their routers stay frozen: LoRA goes on the other linear layers"
"""peft 0.22 can adapt stacked experts, but vLLM 0.30 reads such an adapter rightly for a few families only."""


def with_starting_adapter(training: TrainingPlan, base: Any) -> Any:
    stage = training.stage
    if has_experts(base):
        training.notes["experts"] = "frozen"
        training.progress.say(FROZEN_EXPERTS)
    if parent := stage.inputs.get("parent"):
        return load_adapter(base, parent / ADAPTER, trainable=True)
    lora, origin = stage.recipe.lora, stage.recipe.model
    modules = _target_modules(stage, base)
    set_seed(stage.recipe.seed)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=modules, task_type="CAUSAL_LM")
    with keeping_full_names(config):
        model = get_peft_model(base, config)
    if isinstance(origin, HubModel):  # So that the adapter finds its base on any machine.
        model.active_peft_config.base_model_name_or_path = origin.id
        model.active_peft_config.revision = origin.commit
    return model


def _target_modules(stage: TrainStage, base: Any) -> str | list[str]:
    adaptable, frozen, asked = adaptable_layers(base), has_experts(base), stage.recipe.lora.modules
    for wanted in asked or ():
        if not any(f".{name}".endswith(f".{wanted}") for name in adaptable):
            where = " outside its experts and routers, which stay frozen" if frozen else ""
            remedy = suggest(wanted, {name.rpartition(".")[2] for name in adaptable})
            key = f"runs.{stage.label.run}.lora_modules"
            raise InputError(f"{key}: the decoder has no linear layer {wanted!r}{where}. {remedy}")
    if len(adaptable) == len(linear_layers(base)) and not frozen:
        return list(asked) if asked else "all-linear"
    return [name for name in adaptable if not asked or any(f".{name}".endswith(f".{wanted}") for wanted in asked)]
