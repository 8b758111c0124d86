"""What the methods' trainers share: prompts as token ids, and the fast path's sampling and micro-batches."""

from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from tuneproof.workers.decoding import decode_on_tree
from tuneproof.workers.models import evaluating
from tuneproof.workers.tree import split_by_budget
from tuneproof.workers.trl.rows import Row


class RenderedPrompts(Trainer):
    """The dataset's prompts are keys of `prompt_ids`, so that trl never renders a prompt its own way."""

    def __init__(self, *args: Any, prompt_ids: dict[str, list[int]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prompt_ids = prompt_ids

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [self.prompt_ids[key] for key in prompts], None, {}


class TreeSampling(Trainer):
    sampler_log_probs: list[list[float]] | None

    def sample_on_tree(self, prompts: list[list[int]]) -> list[list[int]]:
        with evaluating(self.model):
            found = dict(
                decode_on_tree(self.model, prompts, self.max_completion_length, self.eos_token_ids, self.temperature)
            )
        self.sampler_log_probs = [found[row].log_probs for row in range(len(prompts))]
        return [found[row].ids for row in range(len(prompts))]


class TreeBatches(Trainer):
    """Takes a whole update as one batch, and cuts it into trees that fit the token budget."""

    def learning_rows(self, inputs: dict[str, Any]) -> list[Row]:
        """The rows that can have a gradient."""
        raise NotImplementedError

    def loss_of(self, rows: list[Row], model: Any, inputs: dict[str, Any]) -> Tensor:
        """These rows' share of the whole batch's loss."""
        return super().compute_loss(model, _only(rows, inputs))

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        rows = [row for row in self.learning_rows(inputs) if row.scored]
        if not rows:  # A zero gradient, not none: the optimizer still steps, on its momentum, as it does in trl.
            return (
                torch.stack([parameter.sum() for parameter in model.parameters() if parameter.requires_grad]).sum() * 0
            )
        *earlier, last = ([rows[i] for i in part] for part in split_by_budget(self.model, [row.ids for row in rows]))
        total: Any = 0.0
        for part in earlier:
            loss = self.loss_of(part, model, inputs)
            self.accelerator.backward(loss)
            total += loss.detach()
        return total + self.loss_of(last, model, inputs)


def _only(rows: list[Row], inputs: dict[str, Any]) -> dict[str, Any]:
    """Masks the other rows and keeps the batch's shape, so that trl's denominators stay those of the whole batch."""
    mask, places = torch.zeros_like(inputs["completion_mask"]), [row.place for row in rows]
    mask[places] = inputs["completion_mask"][places]
    return {**inputs, "completion_mask": mask}
