"""What the methods that sample share on verl: its synchronous PPO trainer, fed with our episodes and watched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transfer_queue
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, register_adv_est
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from tuneproof.proof.evidence import is_flat
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.verl.cluster import ask, cluster
from tuneproof.workers.verl.composing import ppo_config
from tuneproof.workers.verl.episodes import Held, VerlSampler, enqueue, read_back
from tuneproof.workers.verl.session import VerlTraining
from tuneproof.workers.verl.translation import ADVANTAGES, ppo_settings

TRL_EPSILON = 1e-4


@register_adv_est(ADVANTAGES)
def advantages(token_level_rewards: torch.Tensor, response_mask: torch.Tensor, index: Any, config: Any) -> Any:
    """verl's, except that a flat group's are exactly 0, and so are those of a group with a reward that is no number."""
    is_scaled, rewards = config.norm_adv_by_std_in_grpo, token_level_rewards.sum(-1)
    found, _ = compute_grpo_outcome_advantage(token_level_rewards, response_mask, index, TRL_EPSILON, is_scaled)
    for uid in set(index):
        if not (own := rewards[index == uid]).isfinite().all() or is_flat(own.tolist()):
            found[index == uid] = 0
    return found, found


class Trainer(PPOTrainerSync):
    """It is its own agent loop manager: verl calls `generate_sequences` with each step's prompts."""

    watched: tuple[str, ...] = ()
    """Further fields of a trajectory that `measure` reads."""

    def __init__(self, config: Any, training: VerlTraining) -> None:
        super().__init__(config)
        self.training = training

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
        raise NotImplementedError

    def measure(self, held: Sequence[Held]) -> dict[str, Any]:
        """The method's own fields of a step's evidence."""
        raise NotImplementedError

    def on_train_begin(self) -> None:
        limit = self.config.actor_rollout_ref.rollout.max_model_len - 1
        self.collector = self.training.collector_with(VerlSampler(self.get_llm_client(), limit))

    def generate_sequences(self, prompts: Any) -> None:
        size = self.training.group_size
        indices = [int(index) for index in prompts["raw_prompt"] for _ in range(size)]
        self.rollouts = self.training.collect_rollouts(self.collector, indices, self.global_steps - 1)
        fields = self.trajectories(self.rollouts)
        self._is_muted = not any(own["response_mask"].any() for own in fields)
        for own in fields if self._is_muted else ():
            own["response_mask"] = own["loss_mask"] = torch.ones_like(own["response_mask"])
        groups = {uid: fields[place * size : (place + 1) * size] for place, uid in enumerate(prompts["uid"])}
        self._keys = enqueue(groups, self.global_steps)

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        names = ["old_log_probs", "rollout_log_probs", *self.watched]
        found = read_back(list(batch.keys), names, self._is_muted)
        held = [found.pop(key) for key in self._keys if key in found] + list(found.values())
        self.training.before_update(rows := [one.row for one in held])
        ask(self.actor_rollout_wg, "mute", self._is_muted)
        batch = super()._update_actor(batch, metrics)
        gaps = torch.cat([one.values["old_log_probs"] - one.values["rollout_log_probs"] for one in held]).abs()
        ask(self.actor_rollout_wg, "mute", False)
        self.training.after_update(
            rows,
            loss=float(metrics["actor/loss"]),
            grad_norm=float(metrics["actor/grad_norm"]),
            sampler_gap=gaps.mean().item() if len(gaps) else None,
            **self.measure(held),
        )
        return batch

    def _save_checkpoint(self) -> None:
        super()._save_checkpoint()
        self.training.after_saving(self.global_steps)


def configure(training: VerlTraining) -> Any:
    return ppo_config(ppo_settings(training.recipe, training.hand_over(training.order)))


def train(job: Job[TrainRecipe], progress: Reporter, build: Callable[[Any, VerlTraining], Trainer]) -> Outputs:
    with environment_for(job) as world:
        config = configure(training := VerlTraining(job, progress, world))
        with cluster(job, progress):
            transfer_queue.init(config.transfer_queue)
            try:
                (trainer := build(config, training)).init()
                outputs = training.train(trainer.actor_rollout_wg, lambda: trainer.fit(trainer))
                trainer.logger.finish()
                return outputs
            finally:
                transfer_queue.close()
