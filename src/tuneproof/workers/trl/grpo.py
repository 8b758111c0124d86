"""GRPO, on trl's GRPOTrainer. The loss is trl's own on both paths; the fast one only supplies its log-probs."""

import random
from typing import Any

import torch
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from tuneproof.proof.evidence import is_flat
from tuneproof.recipe.recipes import TrainRecipe
from tuneproof.recipe.settings import Grpo
from tuneproof.recipe.stage import Job
from tuneproof.tasks.scoring import Scorer, open_scorer
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.tree import tree_log_probs
from tuneproof.workers.trl.checkpoints import step_seed
from tuneproof.workers.trl.mixins import RenderedPrompts, TreeBatches, TreeSampling
from tuneproof.workers.trl.rows import Row, columns, rows_of, sampled_rows
from tuneproof.workers.trl.session import Session
from tuneproof.workers.trl.witness import GrpoWitness


class Exact(RenderedPrompts, GRPOTrainer):
    """In trl 1.20, rounding gives a flat group advantages near 1e-5, which Adam scales up to a full step."""

    def _calculate_rewards(self, *args: Any) -> Tensor:
        rewards = super()._calculate_rewards(*args)
        self._flat = [is_flat(group) for group in rewards.view(-1, self.num_generations).tolist()]
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        batch["advantages"].view(-1, self.num_generations)[torch.tensor(self._flat)] = 0
        return batch


class OnTree(TreeSampling, TreeBatches, Exact):
    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        return self.sample_on_tree(prompt_ids), None, None

    def learning_rows(self, inputs: dict[str, Any]) -> list[Row]:
        advantages = inputs["advantages"].tolist()
        return [row for row in sampled_rows(inputs) if self.beta or advantages[row.place]]

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        mask = attention_mask[:, -logits_to_keep:].bool()
        log_probs = torch.zeros(mask.shape, device=mask.device)
        if rows := [row for row in rows_of(input_ids, attention_mask, mask) if row.scored]:
            log_probs = log_probs.masked_scatter(mask, tree_log_probs(self.model, *columns(rows), self.temperature))
        # Entropy is no part of the loss, and trl leaves a NaN out of its log.
        return log_probs, torch.full_like(log_probs, torch.nan), None


class Stock(GrpoWitness, Exact):
    pass


class Fast(GrpoWitness, OnTree):
    pass


def build(session: Session, score: Scorer) -> Any:
    settings = session.recipe.settings
    assert isinstance(settings, Grpo)

    def reward(prompts: list[str], completion_ids: list[list[int]], trainer_state: Any, **_: Any) -> list[float]:
        examples = [session.examples[int(index)] for index in prompts]
        texts = [session.renderer.text(ids) for ids in completion_ids]
        rewards = score(examples, texts, seed := step_seed(session.recipe.seed, trainer_state.global_step))
        if not settings.shuffle_rewards:
            return rewards
        trainer.true_rewards, generator, size = rewards, random.Random(seed), settings.group_size
        groups = (rewards[start : start + size] for start in range(0, len(rewards), size))
        return [reward for group in groups for reward in generator.sample(group, size)]

    config = GRPOConfig(
        **session.arguments(settings.group_size),
        num_generations=settings.group_size,
        loss_type=settings.loss,
        scale_rewards="none" if settings.loss == "dr_grpo" else "group",
        beta=settings.kl_coef,
        mask_truncated_completions=settings.mask_truncated,
        router_aux_loss_coef=0.0,
    )
    trainer = session.build(
        Fast if session.on_tree else Stock,
        patience=settings.patience,
        rows_per_prompt=settings.group_size,
        args=config,
        reward_funcs=reward,
        **session.prompts(),
    )
    return trainer


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    assert job.recipe.reward
    with open_scorer(job.recipe.reward.name, job.files.get("reward"), job.time_limit) as score:
        session = Session(job, progress)
        return session.train(build(session, score))
