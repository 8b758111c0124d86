"""What the methods' trainers share: episodes in place of trl's completions, and our own micro-batches."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from tuneproof.tasks.contract import StepInfo
from tuneproof.workers.models.budget import learning_budget, within_memory
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.token_tree.scoring import tree_log_probs
from tuneproof.workers.token_tree.tree import split_by_budget
from tuneproof.workers.trl.session import EXAMPLE, TrlTraining


class InSession(Trainer):
    def __init__(self, *args: Any, training: TrlTraining, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.training = training


class Playing(InSession):
    """The dataset's prompts are indices of examples, so that trl never renders or samples in a way of its own."""

    masks_truncated = False
    rollouts: list[Rollout]
    cut_off: list[bool] | None

    @property
    def step_info(self) -> StepInfo:
        return self.training.step_info_after(self.state.global_step)

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        self._indices = list(map(int, prompts))
        return [self.training.rows[index].ids for index in self._indices], None, {}

    def play(self) -> list[list[int]]:
        self.rollouts = self.training.sample(self._indices, self.state.global_step)
        self.cut_off = [rollout.episode.ending == "truncated" for rollout in self.rollouts]
        if self.is_sampler_check_due():
            self.check_sampler([(rollout.row, rollout.log_probs) for rollout in self.rollouts])
        return [rollout.episode.ids for rollout in self.rollouts]

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        prompt_ids, completion_ids, _, *rest = super()._generate(prompts)
        # trl would tell a truncated sample by its last token, and so mask one that ended on a stop string.
        self.scoring = [
            rollout.row._replace(place=place, scored=() if is_cut and self.masks_truncated else rollout.row.scored)
            for place, (rollout, is_cut) in enumerate(zip(self.rollouts, self.cut_off or (), strict=True))
        ]
        return prompt_ids, completion_ids, [row.mask()[row.start :] for row in self.scoring], *rest

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        return super()._generate_and_score_completions(inputs) | {EXAMPLE: torch.tensor(self._indices)}


class OwnBatches(InSession):
    """Takes a whole update as one batch. It cuts it into trees that fit the token budget, or with images into rows."""

    draft: Any

    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        """The rows that can have a gradient."""
        raise NotImplementedError

    def with_pictures(self, rows: list[TokenRow], inputs: dict[str, Any]) -> list[TokenRow]:
        """For rows that were read from trl's tensors."""
        examples = inputs[EXAMPLE].tolist()
        return [row._replace(pictures=self.training.rows[examples[row.place]].pictures) for row in rows]

    def loss_of(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor:
        """These rows' share of the whole batch's loss."""
        self.scoring = rows
        return super().compute_loss(model, _only(rows, inputs))

    def log_probs(self, model: Any, rows: list[TokenRow], temperature: float = 1.0) -> Tensor:
        if not self.training.on_tree:
            return plain_log_probs(model, rows, temperature)
        if torch.is_grad_enabled():  # Only then is it the policy that sampled, and not a reference or a teacher.
            return tree_log_probs(model, rows, temperature, self.training.activations)
        return within_memory(model.device.type, lambda: tree_log_probs(model, rows, temperature))

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        rows = [row for row in self.learning_rows(inputs) if row.scored]
        before = copy.copy(self.draft)

        def undo() -> None:
            self.draft = copy.copy(before)
            model.zero_grad()
            self.training.activations.clear()

        total = within_memory(self.model.device.type, lambda: self._accumulate(rows, model, inputs), undo)
        self.training.activations.clear()
        # The gradient is there already. Without rows it is zero, not none: the optimizer still steps, as in trl.
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        return total + torch.stack([parameter.flatten()[0] for parameter in trainable[: 1 if rows else None]]).sum() * 0

    @cached_property
    def _parameters(self) -> list[Tensor]:
        return list(self.model.parameters())

    def _accumulate(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor | float:
        total: Tensor | float = 0.0
        max_rows = float("inf") if self.training.on_tree else 1
        for part in split_by_budget([row.context for row in rows], learning_budget(self.model), max_rows):
            loss = self.loss_of([rows[index] for index in part], model, inputs)
            self.accelerator.backward(loss)
            total += loss.detach()
        return total


def _only(rows: list[TokenRow], inputs: dict[str, Any]) -> dict[str, Any]:
    """Masks the other rows and keeps the batch's shape, so that trl's denominators stay those of the whole batch."""
    mask, places = torch.zeros_like(inputs["completion_mask"]), [row.place for row in rows]
    mask[places] = inputs["completion_mask"][places]
    return {**inputs, "completion_mask": mask}
