"""The worker for PPO on verl, with verl's critic, advantages and losses. Rewards are given and recorded as in GRPO."""

from collections.abc import Sequence
from typing import Any

from tuneproof.methods.ppo import Ppo
from tuneproof.proof.evidence import Critic, RewardGroup
from tuneproof.proof.stopping import has_signal
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.training.groups import reward_change
from tuneproof.workers.verl import translation
from tuneproof.workers.verl.cluster import call_engines
from tuneproof.workers.verl.grpo import VerlGRPOTrainer, reward_settings
from tuneproof.workers.verl.on_policy import StoredTrajectory
from tuneproof.workers.verl.translation import VerlInputs, VerlSettings, under


class VerlPPOTrainer(VerlGRPOTrainer):
    _reward_change: float | None = None

    @staticmethod
    def method_settings(recipe: TrainRecipe, inputs: VerlInputs) -> VerlSettings:
        settings = recipe.settings
        assert isinstance(settings, Ppo)
        critic = {
            **under("model", translation.model_settings(recipe, inputs) | {"lora_adapter_path": None}),
            **under("fsdp", translation.engine_settings(recipe)),
            **under("optim", translation.optimizer_settings(recipe) | {"lr": settings.critic_learning_rate}),
            "enable": True,
            "cliprange_value": 0.5,
            "strategy": "fsdp2",
            "ulysses_sequence_parallel_size": recipe.layout.sequence_parallel,
            "ppo_max_token_len_per_gpu": inputs.token_budget,
            "+ppo_infer_max_token_len_per_gpu": inputs.token_budget,
            "+checkpoint.save_lora_only": True,
        }
        algorithm = under("algorithm", {"adv_estimator": "gae", "gamma": settings.gamma, "lam": settings.gae_lambda})
        return reward_settings(settings.group_size, settings.kl_coef) | under("critic", critic) | algorithm

    def sample(self, indices: list[int]) -> list[Rollout]:
        """With one sample for each prompt, draw a second for the proof, until one has shown that replies matter."""
        rollouts, done, log = super().sample(indices), self.global_steps - 1, self.training.event_log
        self._reward_change = None
        if self.training.group_size == 1 and not any(step.reward_change and has_signal(step) for step in log.steps):
            with log.clock.paused():
                second = self.training.collect_rollouts(self.collector, indices, done, draw=1)
                step_info = self.training.step_info_after(done)
                self._reward_change = reward_change(self._rewarded, second, self._reward, step_info)
        return rollouts

    def _update_critic(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._update_critic(batch, metrics)
        change = call_engines(self.critic_wg, "head_change", role="value_model")[0]
        self._critic = Critic(loss=float(metrics["critic/vf_loss"]), change=change)
        return batch

    def step_evidence(self, stored: Sequence[StoredTrajectory]) -> dict[str, Any]:
        evidence: dict[str, Any] = super().step_evidence(stored) | {"critic": self._critic}
        if self.training.group_size > 1:
            return evidence
        groups = evidence["groups"]  # With one sample for each prompt, only the whole batch's rewards can be compared.
        whole_batch = RewardGroup(
            prompts=len(groups),
            rewards=[reward for group in groups for reward in group.rewards],
            tokens=[count for group in groups for count in group.tokens],
            truncated=sum(group.truncated for group in groups),
        )
        return evidence | {"groups": [whole_batch], "reward_change": self._reward_change}


run = VerlPPOTrainer.run
