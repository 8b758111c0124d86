"""The base of each method's trainer: it samples with our collector, and takes the loss on token trees."""

import copy
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback

from tuneproof.errors import is_out_of_memory
from tuneproof.workers.models.budget import checkpoint_if_needed, within_memory
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.token_tree.scoring import tree_log_probs
from tuneproof.workers.token_tree.tree import NO_PREFIX, Prefix
from tuneproof.workers.token_tree.update import update_in_parts
from tuneproof.workers.trl.recorder import EvidenceRecorder, RecordedTrainer
from tuneproof.workers.trl.rows import EXAMPLE, sampled_rows
from tuneproof.workers.trl.training import MicroBatchTooLarge, StageCallback, TrlTraining


class TreeTrainer(RecordedTrainer):
    """A method's trainer has this class first among its bases, and then one of trl's.

    Where `training.replaces_forward_pass`, a whole update comes as one batch, and the loss is taken in parts: trees
    that fit the token budget, or single rows if they have images. Otherwise, as with `fast_path = false`, trl runs
    its own micro-batches and forward passes.
    """

    rollouts: list[Rollout]
    current_rows: list[TokenRow]
    """The rows of the forward pass under way. trl's tensors lack their images and scored positions."""
    prefix = NO_PREFIX
    """The prompt that they share with other parts, already computed."""

    def __init__(self, training: TrlTraining, **trl_arguments: Any) -> None:
        self.training, folder = training, training.stage.folder
        self.settings: Any = training.recipe.settings
        # transformers' loggers write there, if the pipeline asks for any.
        os.environ.update(TENSORBOARD_LOGGING_DIR=str(folder / "tensorboard"), WANDB_DIR=str(folder))
        super().__init__(model=training.model, processing_class=training.renderer.tokenizer, **trl_arguments)
        self.recorder = EvidenceRecorder(
            self,
            folder,
            self.settings.method,
            on_tree=training.on_tree,
            prompts=training.prompt_digests,
            rendered=training.rendered_prompt(),
            notes=training.notes,
        )
        self.add_callback(StageCallback(training, self.recorder))
        self.remove_callback(PrinterCallback)

    def sample_rollouts(self, examples: list[int], width: int = 1) -> None:
        """Set `rollouts` to the current adapter's episodes on the examples with these indices."""
        self.examples = examples
        self.rollouts = self.training.sample(examples, self.state.global_step, width)
        if self.recorder.is_sampler_check_due():
            samples = [(rollout.row, rollout.log_probs) for rollout in self.rollouts]
            self.recorder.check_sampler(samples, self.settings.temperature)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return super().training_step(*args, **kwargs)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error) and self.training.shrink_micro_batches():
                raise MicroBatchTooLarge from error
            raise

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self.recorder.record_batch(inputs)
        if not self.training.replaces_forward_pass:
            padded = sum(inputs[key].numel() for key in ("input_ids", "prompt_ids", "completion_ids") if key in inputs)
            checkpoint_if_needed(self.model, padded, on_tree=False)
            return super().compute_loss(model, inputs, *args, **kwargs)
        examples = inputs[EXAMPLE].tolist()
        rows = [
            row._replace(pictures=self.training.rows[examples[row.place]].pictures)
            for row in self.learning_rows(inputs)
            if row.scored
        ]
        return self.backward_in_parts(rows, model, inputs)

    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        """Return the batch's rows that can have a gradient. By default, those are all its samples."""
        return sampled_rows(inputs)

    def backward_in_parts(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor:
        """Accumulate the gradient of the rows' loss. Return that loss, whose own backward pass adds only zeros."""
        recorded = copy.copy(self.recorder.step)

        def accumulate() -> Tensor | float:
            checkpoint_if_needed(self.model, max((len(row.ids) for row in rows), default=0), self.training.on_tree)
            total: Tensor | float = 0.0
            parts: Iterable[tuple[list[TokenRow], Prefix]] = [([row], NO_PREFIX) for row in rows]
            if self.training.on_tree:
                parts = update_in_parts(self.model, rows, self.training.activations)
            for part, prefix in parts:
                self.current_rows, self.prefix = part, prefix
                loss = self.loss_of(part, model, inputs)
                self.accelerator.backward(loss)
                total += loss.detach()
            self.prefix = NO_PREFIX
            return total

        def undo() -> None:
            self.recorder.step = copy.copy(recorded)
            self.prefix = NO_PREFIX
            model.zero_grad()
            self.training.activations.clear()

        total = within_memory(self.model.device.type, accumulate, undo)
        self.training.activations.clear()
        # Without rows, every parameter needs a gradient of zero and not None, so that the optimizer steps as in trl.
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        attached = trainable[:1] if rows else trainable
        return total + torch.stack([parameter.flatten()[0] for parameter in attached]).sum() * 0

    def loss_of(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor:
        """Return these rows' share of the batch's loss. By default it is trl's loss, with the other rows masked."""
        # The batch keeps its shape, so trl's denominators stay those of the whole batch.
        mask, places = torch.zeros_like(inputs["completion_mask"]), [row.place for row in rows]
        mask[places] = inputs["completion_mask"][places]
        return super().compute_loss(model, {**inputs, "completion_mask": mask})

    def log_probs(self, model: Any, rows: list[TokenRow], temperature: float = 1.0) -> Tensor:
        """Return the log-probs of each row's scored tokens, one after another."""
        if not self.training.on_tree:
            return plain_log_probs(model, rows, temperature)
        if torch.is_grad_enabled():  # Only then is it the policy that sampled, and not a reference or a teacher.
            return tree_log_probs(model, rows, temperature, self.training.activations, self.prefix)
        return within_memory(model.device.type, lambda: tree_log_probs(model, rows, temperature))
