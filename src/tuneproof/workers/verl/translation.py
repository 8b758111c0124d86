"""A recipe as verl's settings. Everything that shapes the result is set, whatever verl's default. Imports no verl."""

from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.methods.grpo import Grpo
from tuneproof.methods.opd import Opd
from tuneproof.methods.ppo import Ppo
from tuneproof.methods.spec import MAX_IMPORTANCE
from tuneproof.stages.recipes import TrainRecipe

Settings = dict[str, Any]
"""By dotted key. A key that starts with "+" is one that verl's dataclasses have and its YAML lacks."""

ADVANTAGES = "tuneproof_grpo"
AGGREGATION = {"dr_grpo": "seq-mean-token-sum-norm", "grpo": "seq-mean-token-mean", "dapo": "token-mean"}
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


class Facts(NamedTuple):
    """What the settings need beside the recipe."""

    name: str
    model: Path
    adapter: Path
    """Handed over because verl's SFT trainer never reads its seed."""
    teacher: Path | None
    rows: Path
    """The whole schedule: one epoch of exactly steps x batch rows, so that verl drops none and ends with the last."""
    checkpoints: Path
    resume: Path | None
    save_every: int
    loggers: list[str]
    longest: int
    """The most tokens that a sequence can have."""
    teacher_context: int | None
    most_sampled: int
    token_budget: int
    dropouts: list[str]
    sampler: str


def _under(prefix: str, settings: Settings) -> Settings:
    return {f"{'+' * key.startswith('+')}{prefix}.{key.removeprefix('+')}": value for key, value in settings.items()}


def _model(recipe: TrainRecipe, facts: Facts) -> Settings:
    return {
        "path": str(facts.model),
        "trust_remote_code": False,
        "lora_rank": recipe.lora.rank,
        "lora_alpha": round(recipe.lora.alpha),  # Only noted in checkpoints: the adapter's own config counts.
        "lora_adapter_path": str(facts.adapter),
        "enable_gradient_checkpointing": recipe.runtime.device == "cuda",
        "use_remove_padding": recipe.layout.sequence_parallel > 1,
        "+override_config.attn_implementation": "sdpa",
        **{f"+override_config.{name}": 0.0 for name in facts.dropouts},
    }


def _engine(recipe: TrainRecipe) -> Settings:
    return {
        "strategy": "fsdp2",
        "model_dtype": "fp32",
        "dtype": DTYPES[recipe.runtime.precision],
        "+mixed_precision": {"param_dtype": recipe.runtime.precision, "reduce_dtype": "fp32", "buffer_dtype": "fp32"},
        "use_torch_compile": False,
        "seed": recipe.seed,
        "ulysses_sequence_parallel_size": recipe.layout.sequence_parallel,
    }


def _optimizer(recipe: TrainRecipe) -> Settings:
    settings = recipe.settings
    return {
        "lr": settings.learning_rate,
        "weight_decay": settings.weight_decay,
        "clip_grad": settings.max_grad_norm,
        "lr_scheduler_type": "constant" if settings.schedule == "constant" else "cosine",  # See `Engine`.
    }


def _common(recipe: TrainRecipe, facts: Facts, dataset: str) -> Settings:
    trainer = {
        "total_epochs": 1,
        "total_training_steps": recipe.settings.steps,
        "device": recipe.runtime.device,
        "nnodes": recipe.layout.nodes,
        "n_gpus_per_node": recipe.layout.ranks // recipe.layout.nodes,
        "logger": facts.loggers,
        "project_name": "tuneproof",
        "experiment_name": facts.name,
        "default_local_dir": str(facts.checkpoints),
        "save_freq": facts.save_every,
        "resume_mode": "resume_path" if facts.resume else "disable",
        "resume_from_path": facts.resume and str(facts.resume),
    }
    data = {
        "train_files": str(facts.rows),
        "train_batch_size": recipe.settings.batch_size,
        "custom_cls.path": "pkg://tuneproof.workers.verl.data",
        "custom_cls.name": dataset,
    }
    return _under("trainer", trainer) | _under("data", data)


def sft_settings(recipe: TrainRecipe, facts: Facts) -> Settings:
    return {
        **_common(recipe, facts, "Lessons"),
        **_under("model", _model(recipe, facts)),
        **_under("engine", _engine(recipe)),
        **_under("optim", _optimizer(recipe)),
        "data.use_dynamic_bsz": True,
        "data.max_token_len_per_gpu": facts.token_budget,
        "+checkpoint.save_lora_only": True,
    }


def ppo_settings(recipe: TrainRecipe, facts: Facts) -> Settings:
    settings = recipe.settings
    assert isinstance(settings, Grpo | Opd | Ppo)
    actor = {
        **_under("fsdp_config", _engine(recipe)),
        **_under("optim", _optimizer(recipe)),
        "strategy": "fsdp2",
        "use_torch_compile": False,
        "ppo_epochs": 1,
        "ppo_mini_batch_size": settings.batch_size,
        "use_dynamic_bsz": True,
        "ppo_max_token_len_per_gpu": facts.token_budget,
        "entropy_coeff": 0.0,
        **dict.fromkeys(("clip_ratio", "clip_ratio_low", "clip_ratio_high"), 0.2),
        "loss_agg_mode": "token-mean",
        "+checkpoint.save_lora_only": True,
    }
    rollout = {
        "name": facts.sampler,
        "dtype": DTYPES[recipe.runtime.precision],
        "temperature": settings.temperature,
        "seed": recipe.seed,
        "tensor_model_parallel_size": 1,
        "load_format": "safetensors",
        "max_model_len": facts.longest + 1,
        "calculate_log_probs": True,
    }
    return {
        **_common(recipe, facts, "Prompts"),
        **_under("actor_rollout_ref.model", _model(recipe, facts)),
        **_under("actor_rollout_ref.actor", actor),
        **_under("actor_rollout_ref.rollout", rollout),
        "data.val_files": str(facts.rows),
        "data.shuffle": False,
        "data.seed": recipe.seed,
        "data.dataloader_num_workers": 0,
        "data.max_prompt_length": facts.longest - (recipe.max_new_tokens or 0),
        "data.max_response_length": recipe.max_new_tokens,
        "trainer.val_before_train": False,
        "algorithm.adv_estimator": ADVANTAGES,
        # Episodes are played and scored in the driver, by the code that every backend shares.
        "reward.num_workers": 0,
        "transfer_queue.enable": True,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        **METHODS[settings.method](recipe, facts),
    }


def _rewarded(settings: Grpo | Ppo) -> Settings:
    # "low_var_kl+" has the value and the gradient of trl's KL.
    actor = {"use_kl_loss": settings.kl_coef > 0, "kl_loss_coef": settings.kl_coef, "kl_loss_type": "low_var_kl+"}
    return {
        **_under("actor_rollout_ref.actor", actor),
        "actor_rollout_ref.rollout.n": settings.group_size,
        "algorithm.rollout_correction.rollout_is": "token",
        "algorithm.rollout_correction.rollout_is_threshold": MAX_IMPORTANCE,
    }


def _grpo(recipe: TrainRecipe, facts: Facts) -> Settings:
    settings = recipe.settings
    assert isinstance(settings, Grpo)
    return {
        **_rewarded(settings),
        "actor_rollout_ref.actor.loss_agg_mode": AGGREGATION[settings.loss],
        "actor_rollout_ref.actor.loss_scale_factor": facts.most_sampled,  # Or verl divides by the padded width.
        "algorithm.norm_adv_by_std_in_grpo": settings.loss != "dr_grpo",
    }


def _ppo(recipe: TrainRecipe, facts: Facts) -> Settings:
    settings = recipe.settings
    assert isinstance(settings, Ppo)
    critic = {
        **_under("model", _model(recipe, facts) | {"lora_adapter_path": None}),
        **_under("fsdp", _engine(recipe)),
        **_under("optim", _optimizer(recipe) | {"lr": settings.critic_learning_rate}),
        "enable": True,
        "cliprange_value": 0.5,
        "strategy": "fsdp2",
        "ulysses_sequence_parallel_size": recipe.layout.sequence_parallel,
        "ppo_max_token_len_per_gpu": facts.token_budget,
        "+ppo_infer_max_token_len_per_gpu": facts.token_budget,
        "+checkpoint.save_lora_only": True,
    }
    algorithm = {"adv_estimator": "gae", "gamma": settings.gamma, "lam": settings.gae_lambda}
    return _rewarded(settings) | _under("critic", critic) | _under("algorithm", algorithm)


def _opd(recipe: TrainRecipe, facts: Facts) -> Settings:
    loss = {"loss_mode": "k1", "use_policy_gradient": True, "use_task_rewards": False, "loss_max_clamp": None}
    teacher = {
        "model_path": str(facts.teacher),
        "inference.tensor_model_parallel_size": 1,
        "inference.max_model_len": facts.teacher_context or facts.longest + 1,
        "inference.gpu_memory_utilization": 0.8,
    }
    return {
        "distillation.enabled": True,
        "distillation.nnodes": 1,
        "distillation.n_gpus_per_node": 1,
        **_under("distillation.distillation_loss", loss),
        **_under("distillation.teacher_models.teacher_model", teacher),
    }


METHODS = {"grpo": _grpo, "opd": _opd, "ppo": _ppo}
