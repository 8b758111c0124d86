"""The worker for GRPO on verl, with verl's loss. A variant of GRPO subclasses its trainer, and so gets its settings."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tuneproof.methods.grpo import Grpo
from tuneproof.methods.spec import MAX_IMPORTANCE
from tuneproof.proof.evidence import first_copies, is_flat, net_rewards
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.stages.stage import TrainStage
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.rewards import WeightedReward, open_reward
from tuneproof.workers.training.event_log import reward_groups
from tuneproof.workers.training.groups import rewarded_batch
from tuneproof.workers.verl import on_policy
from tuneproof.workers.verl.on_policy import StoredTrajectory, Trajectory, VerlOnPolicyTrainer
from tuneproof.workers.verl.training import VerlTraining
from tuneproof.workers.verl.translation import VerlInputs, VerlSettings

LOSS_AGGREGATION = {"dr_grpo": "seq-mean-token-sum-norm", "grpo": "seq-mean-token-mean", "dapo": "token-mean"}


def reward_settings(group_size: int, kl_coef: float) -> VerlSettings:
    """Return the settings that GRPO and PPO share."""
    return {
        "actor_rollout_ref.actor.use_kl_loss": kl_coef > 0,
        "actor_rollout_ref.actor.kl_loss_coef": kl_coef,
        "actor_rollout_ref.actor.kl_loss_type": "low_var_kl+",  # This has the value and the gradient of trl's KL.
        "actor_rollout_ref.rollout.n": group_size,
        "algorithm.rollout_correction.rollout_is": "token",
        "algorithm.rollout_correction.rollout_is_threshold": MAX_IMPORTANCE,
    }


class VerlGRPOTrainer(VerlOnPolicyTrainer):
    def __init__(self, config: Any, training: VerlTraining, reward: WeightedReward) -> None:
        super().__init__(config, training)
        self._reward = reward
        self._masks_truncated = training.recipe.settings.masks_truncated
        self._has_kl = config.actor_rollout_ref.actor.use_kl_loss
        self.evidence_fields = ("ref_log_prob",) if self._has_kl else ()

    @classmethod
    def run(cls, stage: TrainStage, progress: Reporter, **arguments: Any) -> Outputs:
        with open_reward(stage) as reward:
            return super().run(stage, progress, reward=reward, **arguments)

    @staticmethod
    def method_settings(recipe: TrainRecipe, inputs: VerlInputs) -> VerlSettings:
        settings = recipe.settings
        assert isinstance(settings, Grpo)
        return reward_settings(settings.group_size, settings.kl_coef) | {
            "actor_rollout_ref.actor.loss_agg_mode": LOSS_AGGREGATION[settings.loss],
            "actor_rollout_ref.actor.loss_scale_factor": inputs.most_sampled,  # Or verl divides by the padded width.
            "algorithm.norm_adv_by_std_in_grpo": settings.loss != "dr_grpo",
        }

    def sample(self, indices: list[int]) -> list[Rollout]:
        done = self.global_steps - 1
        redraw = partial(self.training.collect_rollouts, self.collector, done=done)
        self._rewarded = rewarded_batch(self.training, self._reward, done, indices, super().sample(indices), redraw)
        return self._rewarded.rollouts

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[Trajectory]:
        return [
            on_policy.trajectory_of(rollout, reward, self._masks_truncated and rollout.is_truncated)
            for rollout, reward in zip(rollouts, self._rewards_for_verl(rollouts), strict=True)
        ]

    def _rewards_for_verl(self, rollouts: Sequence[Rollout]) -> Iterator[float]:
        """Yield the rewards, made equal where they differ only among identical samples, which leaves no advantage."""
        size = self.training.group_size
        for start in range(0, len(rollouts), size):
            rewards = self._rewarded.rewards[start : start + size]
            net = net_rewards(rewards, first_copies([rollout.row.ids for rollout in rollouts[start : start + size]]))
            yield from net if is_flat(net) else rewards

    def step_evidence(self, stored: Sequence[StoredTrajectory]) -> dict[str, Any]:
        rewarded, rows = self._rewarded, [trajectory.row for trajectory in stored]
        by_prompt: dict[str, list[int]] = {}
        for place, trajectory in enumerate(stored):
            by_prompt.setdefault(trajectory.prompt_id, []).append(place)
        members, truncated = list(by_prompt.values()), [rollout.is_truncated for rollout in self.rollouts]
        groups = reward_groups(members, rows, rewarded.rewards, truncated, rewarded.true_rewards)
        return rewarded.drawn.step_fields() | {
            "groups": groups + rewarded.discarded_groups,
            "discarded_rows": rewarded.discarded_rows,
            "kl": _kl_to_reference(stored) if self._has_kl else None,
            "samples": self.training.event_log.group_samples(groups, members, rows),
        }


def _kl_to_reference(stored: Sequence[StoredTrajectory]) -> float:
    gaps = on_policy.log_prob_gaps(stored, "ref_log_prob", "old_log_probs").double()
    return (gaps.exp() - gaps - 1).sum().item() / max(1, len(gaps))


run = VerlGRPOTrainer.run
