"""DPO, on trl's DPOTrainer, which keeps the reference adapter. A variant such as ipo.py changes `preference_loss`."""

from functools import partial
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import DPOConfig
from trl.trainer.utils import use_adapter

from tuneproof.workers.models.loading import evaluating
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.training.event_log import SAMPLE_ROWS
from tuneproof.workers.training.pairs import Pair, sibling_pairs, written_pair
from tuneproof.workers.trl.overrides import DPOOverrides
from tuneproof.workers.trl.rows import EXAMPLE
from tuneproof.workers.trl.training import TrlTraining, train
from tuneproof.workers.trl.tree_trainer import TreeTrainer


class TreeDPOTrainer(TreeTrainer, DPOOverrides):
    """The loss is worked out without a gradient first. Its slope then weights each row, so rows can go in any parts."""

    def __init__(self, training: TrlTraining) -> None:
        arguments = training.arguments(as_one_batch=True)
        super().__init__(
            training,
            args=DPOConfig(
                **arguments, train_sampling_strategy="sequential", remove_unused_columns=False, max_length=None
            ),
            train_dataset=Dataset.from_dict({EXAMPLE: training.order}),
            data_collator=lambda rows: {EXAMPLE: torch.tensor([row[EXAMPLE] for row in rows])},
        )
        self.recorder.is_on_policy = self.settings.samples
        self._without_gradient = FrozenModel(self.model, training.recipe.runtime)

    @staticmethod
    def preference_loss(margins: Tensor, beta: float) -> Tensor:
        """Return the mean loss. A pair's margin is winner minus loser of the summed log(policy / reference)."""
        return (-torch.nn.functional.logsigmoid(beta * margins)).mean()

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        examples = inputs[EXAMPLE].tolist()
        pairs = self._sampled_pairs(examples) if self.settings.samples else self._written_pairs(examples)
        winners_and_losers = [row for pair in pairs for row in pair]
        self.rows = [row._replace(place=place) for place, row in enumerate(winners_and_losers)]
        self._record_pairs(examples)
        if self.rows:
            self._find_slopes()
        return self.backward_in_parts([row for row in self.rows if row.scored], model, inputs)

    def _written_pairs(self, examples: list[int]) -> list[Pair]:
        builder = self.training.prompt_builder
        pairs = [written_pair(builder, self.training.examples[index], self.settings) for index in examples]
        self.recorder.step.ties = pairs.count(None)
        return list(filter(None, pairs))

    def _sampled_pairs(self, examples: list[int]) -> list[Pair]:
        self.sample_rollouts(examples, self.settings.width)
        self.training.activations.clear()
        step, step_info = self.recorder.step, self.training.step_info_after(self.state.global_step)
        rewards = self.training.reward([leaf.episode for leaf in self.rollouts], step_info)
        pairs, step.groups = sibling_pairs(self.rollouts, rewards.values)
        step.ties = len(step.groups) - len(pairs)
        step.of_rewards = rewards.step_fields()
        return pairs

    def _record_pairs(self, examples: list[int]) -> None:
        step, rows = self.recorder.step, self.rows
        step.rows = [self.training.rows[index] for index in examples]
        step.pairs, step.tokens = len(rows) // 2, sum(len(row.scored) for row in rows)
        if rows:
            step.tokens_beyond_rows = sum(len(row.ids) for row in rows) - sum(len(row.ids) for row in step.rows)
        # A winner is shown with the reward 1, and a loser with 0.
        step.samples = [self.recorder.event_log.sample_of(row, 1 - row.place % 2) for row in rows[:SAMPLE_ROWS]]
        self.recorder.probe_start_once(rows or step.rows)

    def _find_slopes(self) -> None:
        """Work out the batch's loss, and its derivative by each row's summed log-probs."""
        with evaluating(self.model):
            by_policy = self._without_gradient.score(self.rows)
            with use_adapter(self.model, adapter_name="ref"):
                by_reference = self._without_gradient.score(self.rows)
        self.recorder.check_reference(list(zip(self.rows, by_reference, strict=True)))
        log_ratios = [
            torch.tensor(policy, dtype=torch.float64) - torch.tensor(reference)
            for policy, reference in zip(by_policy, by_reference, strict=True)
        ]
        sums = torch.stack([by_token.sum() for by_token in log_ratios]).requires_grad_()
        self._loss = self.preference_loss(sums[0::2] - sums[1::2], self.settings.beta)
        self._slopes = torch.autograd.grad(self._loss, sums)[0].tolist()
        self.recorder.step.kl_sum = torch.cat(log_ratios).square().sum().item() / 2

    def loss_of(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor:
        log_probs = self.log_probs(self.model, rows)
        slopes = log_probs.new_tensor([self._slopes[row.place] for row in rows for _ in row.scored])
        return (slopes * (log_probs - log_probs.detach())).sum() + self._loss.item() * len(rows) / len(self.rows)


run = partial(train, trainer_class=TreeDPOTrainer)
