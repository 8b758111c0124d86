"""Translates a recipe into the verl settings that all methods share. Each trainer adds its own method's.

Everything that shapes the result is set, whatever verl's default. This module imports no verl.
"""

from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.methods.spec import SCHEDULES, SamplingSettings
from tuneproof.runtime.vllm_memory import TOKENS_PER_PASS
from tuneproof.stages.recipes import TrainRecipe

VerlSettings = dict[str, Any]
"""The keys are dotted. One that starts with "+" is in verl's dataclasses, and missing from its YAML."""

ADVANTAGES = "tuneproof_grpo"
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
TEACHER = "distillation.teacher_models.teacher_model"
TEACHER_CHUNK_TOKENS = 2048
"""A teacher reads this many tokens at once. With verl's 8,192, their logits alone would take 14 GiB for Qwen3."""
VLLM_OPTIONS = {
    # Or vLLM would load a model's vision tower, keep memory for its largest input, and ask for its processor's files.
    "+engine_kwargs.vllm.language_model_only": True,
    # On an H100, vLLM 0.24 takes FlashInfer for linear attention, without looking whether it is there.
    "+engine_kwargs.vllm.gdn_prefill_backend": "triton",
}


class VerlInputs(NamedTuple):
    """The paths and sizes that the settings need beside the recipe."""

    name: str
    model: Path
    adapter: Path
    """verl is given the starting adapter, because its SFT trainer never reads its seed."""
    teacher: Path | None
    rows: Path
    """One epoch of exactly steps x batch rows, so that verl drops none and ends with the last."""
    checkpoints: Path
    resume: Path | None
    save_every: int
    loggers: list[str]
    longest: int
    """The most tokens that a sequence can have."""
    teacher_context: int | None
    most_sampled: int
    token_budget: int
    sampler: str


def under(prefix: str, settings: VerlSettings) -> VerlSettings:
    """Return the settings with `prefix` before each key, and after its "+" if it has one."""
    return {f"+{prefix}.{key[1:]}" if key[0] == "+" else f"{prefix}.{key}": value for key, value in settings.items()}


def model_settings(recipe: TrainRecipe, inputs: VerlInputs) -> VerlSettings:
    return {
        "path": str(inputs.model),
        "trust_remote_code": False,
        "lora_rank": recipe.lora.rank,
        "lora_alpha": round(recipe.lora.alpha),  # Only noted in checkpoints: the adapter's own config counts.
        "lora_adapter_path": str(inputs.adapter),
        "enable_gradient_checkpointing": recipe.runtime.device == "cuda",
        "use_remove_padding": recipe.layout.sequence_parallel > 1,
        "+override_config.attn_implementation": None,  # transformers chooses, as on trl. verl's choice is flash-attn.
    }


def engine_settings(recipe: TrainRecipe) -> VerlSettings:
    return {
        "strategy": "fsdp2",
        "model_dtype": recipe.runtime.precision,  # This is the frozen base's. peft keeps an adapter in fp32.
        "dtype": DTYPES[recipe.runtime.precision],
        "+mixed_precision": {"param_dtype": recipe.runtime.precision, "reduce_dtype": "fp32", "buffer_dtype": "fp32"},
        "use_torch_compile": False,
        "seed": recipe.seed,
        "ulysses_sequence_parallel_size": recipe.layout.sequence_parallel,
    }


def optimizer_settings(recipe: TrainRecipe) -> VerlSettings:
    settings = recipe.settings
    return {
        "lr": settings.learning_rate,
        "weight_decay": settings.weight_decay,
        "clip_grad": settings.max_grad_norm,
        "lr_warmup_steps": settings.warmup_steps,
        # verl 0.9.1 refuses most schedules' names, so this key takes the schedule's number to `RecipeEngine`.
        "num_cycles": SCHEDULES.index(settings.schedule),
    }


def _common_settings(recipe: TrainRecipe, inputs: VerlInputs, dataset: str) -> VerlSettings:
    trainer = {
        "total_epochs": 1,
        "total_training_steps": recipe.settings.steps,
        "device": recipe.runtime.device,
        "nnodes": recipe.layout.nodes,
        "n_gpus_per_node": recipe.layout.ranks // recipe.layout.nodes,
        "logger": inputs.loggers,
        "project_name": "tuneproof",
        "experiment_name": inputs.name,
        "default_local_dir": str(inputs.checkpoints),
        "save_freq": inputs.save_every,
        "resume_mode": "resume_path" if inputs.resume else "disable",
        "resume_from_path": inputs.resume and str(inputs.resume),
    }
    data = {
        "train_files": str(inputs.rows),
        "train_batch_size": recipe.settings.batch_size,
        "custom_cls.path": "pkg://tuneproof.workers.verl.data",
        "custom_cls.name": dataset,
    }
    return under("trainer", trainer) | under("data", data)


def sft_settings(recipe: TrainRecipe, inputs: VerlInputs) -> VerlSettings:
    return {
        **_common_settings(recipe, inputs, "SupervisedDataset"),
        **under("model", model_settings(recipe, inputs)),
        **under("engine", engine_settings(recipe)),
        **under("optim", optimizer_settings(recipe)),
        "data.use_dynamic_bsz": True,
        "data.max_token_len_per_gpu": inputs.token_budget,
        "+checkpoint.save_lora_only": True,
    }


def on_policy_settings(recipe: TrainRecipe, inputs: VerlInputs) -> VerlSettings:
    settings = recipe.settings
    assert isinstance(settings, SamplingSettings)
    actor = {
        **under("fsdp_config", engine_settings(recipe)),
        **under("optim", optimizer_settings(recipe)),
        "strategy": "fsdp2",
        "use_torch_compile": False,
        "ppo_epochs": 1,
        "ppo_mini_batch_size": settings.batch_size,
        "use_dynamic_bsz": True,
        "ppo_max_token_len_per_gpu": inputs.token_budget,
        "entropy_coeff": 0.0,
        **dict.fromkeys(("clip_ratio", "clip_ratio_low", "clip_ratio_high"), 0.2),
        "loss_agg_mode": "token-mean",
        "+checkpoint.save_lora_only": True,
    }
    rollout = {
        "name": inputs.sampler,
        "dtype": DTYPES[recipe.runtime.precision],
        "temperature": settings.temperature,
        "seed": recipe.seed,
        "tensor_model_parallel_size": 1,
        "load_format": "safetensors",
        "max_model_len": inputs.longest + 1,
        "max_num_batched_tokens": TOKENS_PER_PASS,
        "calculate_log_probs": True,
        "logprobs_mode": "processed_logprobs",  # After the temperature, as the trainer's are.
        "checkpoint_engine.update_weights_bucket_megabytes": 256,  # verl's 2 GiB are meant for whole models.
        **VLLM_OPTIONS,
    }
    return {
        **_common_settings(recipe, inputs, "PromptDataset"),
        **under("actor_rollout_ref.model", model_settings(recipe, inputs)),
        **under("actor_rollout_ref.actor", actor),
        **under("actor_rollout_ref.rollout", rollout),
        "data.val_files": str(inputs.rows),
        "data.shuffle": False,
        "data.seed": recipe.seed,
        "data.dataloader_num_workers": 0,
        "data.max_prompt_length": inputs.longest - (recipe.max_new_tokens or 0),
        "data.max_response_length": recipe.max_new_tokens,
        "trainer.val_before_train": False,
        "algorithm.adv_estimator": ADVANTAGES,
        # Rollouts are collected and scored in the driver, by the code that every backend shares.
        "reward.num_workers": 0,
        "transfer_queue.enable": True,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }
