"""Every use of a private method of trl's or transformers' trainers, for trl 1.20 and transformers 5.27.

Each override says why no public hook will do, and hands over to a method with a plain name, which our trainers
implement. Where a hook is given `by_trl`, calling that runs trl's own code on the same arguments. After an upgrade,
tests/workers/trl/test_overrides.py tells which of the signatures have changed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer
from trl import DistillationTrainer, DPOTrainer, GRPOTrainer


class TrainerOverrides(Trainer):
    """Overrides for every trainer that records evidence."""

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        # Callbacks are told the norm only on the steps that log, and only after the step has ended.
        norm = super()._get_grad_norm(*args, **kwargs)
        self.recorder.step.grad_norm = float(norm)
        return norm

    def save_checkpoint_now(self) -> None:
        # `control.should_save` takes effect only at the end of a step, which a step that failed never reaches.
        self._save_checkpoint(self.model, None)
        self.callback_handler.on_save(self.args, self.state, self.control)


class GenerationOverrides(Trainer):
    """Overrides that need the hook `generate_completions`, and serve GRPOTrainer and DistillationTrainer alike."""

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> Any:
        # No callback surrounds trl's sampling, and DistillationTrainer has no `rollout_func` to replace it.
        by_trl = partial(super()._generate_single_turn, prompt_ids, images, *args, **kwargs)
        return self.generate_completions(by_trl, prompt_ids, images)


class GRPOOverrides(GRPOTrainer):
    """Overrides that need the hooks `finish_batch` and `completion_log_probs`."""

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        # trl's batch and its log keep only advantages and averages, but the proof needs each sample's reward.
        by_function = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
        # As in trl, one function may pass on a sample by returning None, so long as another scores it.
        rewards = (by_function * self.reward_weights.to(by_function.device)).nansum(1)
        self._rewards_and_completions = rewards.masked_fill(by_function.isnan().all(1), torch.nan), completion_ids
        return by_function

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        # Only here are the groups whole. trl shuffles the batch and splits it before any public method sees it.
        batch = super()._generate_and_score_completions(inputs)
        return self.finish_batch(batch, *self._rewards_and_completions)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        # This is trl's forward pass, for the policy and the reference. With only it replaced, the loss stays trl's.
        forward = super()._get_per_token_logps_and_entropies
        by_trl = partial(forward, model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        return self.completion_log_probs(by_trl, model, input_ids, logits_to_keep)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        # trl logs a mean of its micro-batches' means, but the evidence weights each by its tokens.
        loss = super()._compute_loss(model, inputs)
        if self.beta and self.model.training:
            self.recorder.record_kl(self._metrics["train"]["kl"][-1], inputs)
        return loss


class DistillationOverrides(GenerationOverrides, DistillationTrainer):
    """Overrides that need the hooks `generate_completions` and `distillation_loss`."""

    def _compute_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Any:
        # The public `compute_loss` also works out the denominator and logs, which every estimator should keep.
        by_trl = partial(super()._compute_loss, student, inputs, tokens)
        return self.distillation_loss(by_trl, student, inputs, tokens)


class DistillationRolloutOverrides(DistillationOverrides):
    """Overrides that make up for the `rollout_func` that DistillationTrainer lacks.

    They need the hooks `prompt_ids`, `loss_masks` and `finish_batch` too.
    """

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        # trl would render the prompts in a way of its own, but they must be the tokens that evaluation sees.
        return self.prompt_ids(prompts), None, {}

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        # trl masks only the results of tools that it ran itself, and not an environment's turns or forced tokens.
        prompt_ids, completion_ids, _, *rest = super()._generate(prompts)
        return prompt_ids, completion_ids, self.loss_masks(), *rest

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        # What is added here is shuffled and split along with the rest of the batch.
        return self.finish_batch(super()._generate_and_score_completions(inputs))


class DPOOverrides(DPOTrainer):
    """Overrides that let DPOTrainer take a data set that holds only the indices of examples."""

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        # Unlike SFTConfig, DPOConfig has no `skip_prepare_dataset`.
        return dataset
