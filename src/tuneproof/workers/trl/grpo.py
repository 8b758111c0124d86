"""GRPO, on trl's GRPOTrainer. The loss is trl's own on both paths; the fast one only supplies its log-probs."""

from typing import Any

import torch
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from tuneproof.methods.grpo import Grpo
from tuneproof.methods.spec import MAX_IMPORTANCE
from tuneproof.proof.evidence import is_flat
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.rewards import WeightedReward, open_reward
from tuneproof.workers.trl.mixins import OwnBatches, Playing
from tuneproof.workers.trl.rows import sampled_rows
from tuneproof.workers.trl.session import TrlTraining, train
from tuneproof.workers.trl.witness import GrpoWitness


class Exact(Playing, GRPOTrainer):
    """In trl 1.20, rounding gives a flat group advantages near 1e-5, which Adam scales up to a full step."""

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        ids, is_separate = self.play(), self.training.has_separate_sampler
        return ids, [rollout.aligned_log_probs() for rollout in self.rollouts] if is_separate else None, None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """trl corrects for another engine's log-probs only while it takes that engine for a vLLM of its own."""
        self.use_vllm = "sampling_per_token_logps" in inputs
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False

    def _calculate_rewards(self, *args: Any) -> Tensor:
        rewards = super()._calculate_rewards(*args)
        self._flat = [is_flat(group) for group in rewards.view(-1, self.num_generations).tolist()]
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        batch["advantages"].view(-1, self.num_generations)[torch.tensor(self._flat)] = 0
        return batch


class OwnPasses(OwnBatches, Exact):
    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        advantages = inputs["advantages"].tolist()
        return self.with_pictures([row for row in sampled_rows(inputs) if self.beta or advantages[row.place]], inputs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        """Of the rows in `scoring`, because trl does not say here which tokens carry loss."""
        log_probs = torch.zeros(len(input_ids), logits_to_keep, device=input_ids.device)
        if rows := [row for row in self.scoring if row.scored]:
            cells = torch.tensor([(row.place, position - row.start) for row in rows for position in row.scored])
            log_probs = log_probs.index_put(tuple(cells.T), self.log_probs(self.model, rows, self.temperature))
        # Entropy is no part of the loss, and trl leaves a NaN out of its log.
        return log_probs, torch.full_like(log_probs, torch.nan), None


class Stock(GrpoWitness, Exact):
    pass


class Fast(GrpoWitness, OwnPasses):
    pass


def build(training: TrlTraining, score: WeightedReward) -> Any:
    settings = training.recipe.settings
    assert isinstance(settings, Grpo)

    def reward(log_metric: Any, **_: Any) -> list[float]:
        rewards = score([rollout.episode for rollout in trainer.rollouts], trainer.step_info)
        trainer.draft.components, trainer.draft.timeouts = rewards.components, rewards.timeouts
        for name, mean in rewards.components.items():
            log_metric(f"components/{name}", mean)
        if not settings.shuffle_rewards:
            return rewards.values
        trainer.true_rewards = rewards.values
        return rewards.shuffled(settings.group_size, trainer.step_info.seed)

    config = GRPOConfig(
        **training.sampling_arguments(),
        num_generations=settings.group_size,
        loss_type=settings.loss,
        scale_rewards="none" if settings.loss == "dr_grpo" else "group",
        beta=settings.kl_coef,
        mask_truncated_completions=False,
        router_aux_loss_coef=0.0,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=MAX_IMPORTANCE,
    )
    trainer = training.build(
        Fast if training.has_own_passes else Stock,
        patience=settings.patience,
        args=config,
        reward_funcs=reward,
        train_dataset=training.prompts(),
    )
    trainer.masks_truncated = settings.mask_truncated
    return trainer


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    with open_reward(job) as score:
        return train(job, progress, lambda training: build(training, score))
