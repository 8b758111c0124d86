"""DPO and IPO, on trl's DPOTrainer, which keeps the reference adapter."""

from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import use_adapter

from tuneproof.methods.dpo import Dpo
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.images import placeholder_ids
from tuneproof.workers.models.loading import evaluating
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.rewards import WeightedReward, open_reward
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.training.event_log import SAMPLE_ROWS, sample_of
from tuneproof.workers.training.pairs import Pair, sibling_pairs, written_pair
from tuneproof.workers.trl.mixins import OwnBatches
from tuneproof.workers.trl.session import EXAMPLE, TrlTraining, train
from tuneproof.workers.trl.witness import SamplingWitness


def preference_loss(method: str, margins: Tensor, beta: float) -> Tensor:
    """`margins` are winner minus loser of the summed log(policy / reference). trl 1.20's IPO would average instead."""
    each = (margins - 1 / (2 * beta)).square() if method == "ipo" else -torch.nn.functional.logsigmoid(beta * margins)
    return each.mean()


class Trainer(SamplingWitness, OwnBatches, DPOTrainer):
    """The loss is worked out without a gradient first. Its slope then weights each row, so rows can go in any parts."""

    def __init__(self, *args: Any, settings: Dpo, score: WeightedReward, **kwargs: Any) -> None:
        super().__init__(*args, data_collator=lambda rows: {EXAMPLE: [row[EXAMPLE] for row in rows]}, **kwargs)
        self.settings, self.score, self.temperature = settings, score, settings.temperature
        self.method: str = settings.method
        self.is_sampling, self._passes = settings.samples, FrozenModel(self.model, self.training.recipe.runtime)

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        indices = inputs[EXAMPLE]
        pairs = self._sampled(indices) if self.settings.samples else self._written(indices)
        self.rows = [row._replace(place=place) for place, row in enumerate(row for pair in pairs for row in pair)]
        self.draft.rows = [self.training.rows[index] for index in indices]
        return {EXAMPLE: torch.tensor(indices)}

    def _written(self, indices: list[int]) -> list[Pair]:
        found = [
            written_pair(self.training.prompt_builder, self.training.examples[at], self.settings.rejected)
            for at in indices
        ]
        self.draft.ties = found.count(None)
        return list(filter(None, found))

    def _sampled(self, indices: list[int]) -> list[Pair]:
        leaves = self.training.sample(indices, step := self.state.global_step, self.settings.width)
        self.training.activations.clear()
        if self.is_sampler_check_due():
            self.check_sampler([(leaf.row, leaf.log_probs) for leaf in leaves])
        rewards = self.score([leaf.episode for leaf in leaves], self.training.step_info_after(step))
        pairs, self.draft.groups = sibling_pairs(leaves, rewards.values)
        self.draft.ties = len(self.draft.groups) - len(pairs)
        self.draft.components, self.draft.timeouts = rewards.components, rewards.timeouts
        return pairs

    def observe(self, inputs: dict[str, Any]) -> None:
        draft, rows = self.draft, self.rows
        draft.pairs, draft.tokens = len(rows) // 2, sum(len(row.scored) for row in rows)
        draft.masked_tokens = sum(len(row.ids) for row in rows) - sum(len(row.ids) for row in draft.rows) if rows else 0
        draft.samples = [sample_of(row, self.renderer, 1 - row.place % 2) for row in rows[:SAMPLE_ROWS]]
        if self.event_log.starting_state is None:
            self.event_log.probe_start([row.ids for row in rows or draft.rows], placeholder_ids(self.model.config))

    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        if not self.rows:
            return []
        with evaluating(self.model):
            own = self._passes.score(self.rows)
            with use_adapter(self.model, adapter_name="ref"):
                reference = self._passes.score(self.rows)
        gaps = [torch.tensor(a, dtype=torch.float64) - torch.tensor(b) for a, b in zip(own, reference, strict=True)]
        ratios = torch.stack([gap.sum() for gap in gaps]).requires_grad_()
        self._loss = preference_loss(self.method, ratios[0::2] - ratios[1::2], self.settings.beta)
        self._slopes = torch.autograd.grad(self._loss, ratios)[0].tolist()
        self.draft.kl_sum = torch.cat(gaps).square().sum().item() / 2
        return self.rows

    def loss_of(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor:
        log_probs = self.log_probs(self.model, rows)
        slopes = log_probs.new_tensor([self._slopes[row.place] for row in rows for _ in row.scored])
        return (slopes * (log_probs - log_probs.detach())).sum() + self._loss.item() * len(rows) / len(self.rows)


def build(training: TrlTraining, score: WeightedReward) -> Any:
    settings = training.recipe.settings
    assert isinstance(settings, Dpo)
    arguments = training.arguments(is_whole=True)
    config = DPOConfig(**arguments, train_sampling_strategy="sequential", remove_unused_columns=False, max_length=None)
    data, patience = Dataset.from_dict({EXAMPLE: training.order}), settings.patience
    return training.build(Trainer, patience, args=config, train_dataset=data, settings=settings, score=score)


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    with open_reward(job) as score:
        return train(job, progress, lambda training: build(training, score))
