"""Composes settings against verl's own config, and has verl instantiate and validate it before anything starts."""

import copy
from importlib.util import find_spec
from typing import Any

from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from tuneproof.workers.verl.translation import Settings


def _composed(name: str, settings: Settings) -> Any:
    """No override strings: a misspelt key is an error."""
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose(name)
    for key, value in settings.items():
        OmegaConf.update(config, key.removeprefix("+"), value, force_add=key.startswith("+"))
    return config


def sft_config(settings: Settings) -> Any:
    config = _composed("sft_trainer_engine", settings)
    for part in (config.model, config.engine, config.optim, config.checkpoint):
        omega_conf_to_dataclass(part)
    return config


def ppo_config(settings: Settings) -> Any:
    config = _composed("ppo_trainer", settings)
    for part in (config.actor_rollout_ref.model, config.actor_rollout_ref.rollout, config.distillation):
        omega_conf_to_dataclass(part)
    if need_critic(config):
        omega_conf_to_dataclass(config.critic)
    checked = copy.deepcopy(config)
    if not find_spec("vllm"):  # With LoRA, the validation imports it.
        checked.actor_rollout_ref.rollout.name = "absent"
    validate_config(checked, need_reference_policy(config), need_critic(config))
    return config
