"""GRPO, on trl's GRPOTrainer. The loss is trl's own on both paths; the fast path only supplies its log-probs.

The variant that `MethodSpec` has as its example needs only this in lopsided.py, and then runs on both paths:

    class LopsidedTrainer(TreeGRPOTrainer):
        def advantages(self, rewards: Tensor, usual: Tensor) -> Tensor:
            return super().advantages(rewards, usual.where(usual > 0, usual * self.settings.negative_weight))

    run = partial(train, trainer_class=LopsidedTrainer)
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from trl import GRPOConfig

from tuneproof.methods.spec import MAX_IMPORTANCE
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.training.groups import rewarded_batch
from tuneproof.workers.trl.overrides import GRPOOverrides
from tuneproof.workers.trl.rows import EXAMPLE, sampled_rows, with_reference
from tuneproof.workers.trl.training import TrlTraining, train
from tuneproof.workers.trl.tree_trainer import TreeTrainer


class TreeGRPOTrainer(TreeTrainer, GRPOOverrides):
    """The methods stand in the order in which a step calls them. trl reaches some through `GRPOOverrides`."""

    def __init__(self, training: TrlTraining) -> None:
        config = self.trl_config(training, training.recipe.settings)
        super().__init__(training, args=config, reward_funcs=self.reward, train_dataset=training.prompts())
        self.rollout_func = self.sample  # Given to the constructor, it would draw a warning in trl 1.20.
        self.recorder.group_size = self.num_generations

    def trl_config(self, training: TrlTraining, settings: Any) -> GRPOConfig:
        return GRPOConfig(
            **training.sampling_arguments(),
            num_generations=settings.group_size,
            loss_type=settings.loss,
            scale_rewards="none" if settings.loss == "dr_grpo" else "group",
            beta=settings.kl_coef,
            # trl would tell a truncated sample by its last token, and so mask one that ended on a stop string.
            mask_truncated_completions=False,
            router_aux_loss_coef=0.0,
            vllm_importance_sampling_mode="token_truncate",
            vllm_importance_sampling_clip_max=MAX_IMPORTANCE,
        )

    # 1. Sample rollouts and reward them. With `resample_flat`, other prompts then replace those of flat groups.

    def sample(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        """Return an episode for each prompt, which is the index of an example, once for each member of its group."""
        training, done = self.training, self.state.global_step
        self.sample_rollouts(list(map(int, prompts)))
        self.rewarded = rewarded_batch(
            training, training.reward, done, self.examples, self.rollouts, partial(training.sample, done=done)
        )
        self.examples, self.rollouts = self.rewarded.examples, self.rewarded.rollouts
        self.current_rows = [
            rollout.learning_row(self.settings.mask_truncated)._replace(place=place)
            for place, rollout in enumerate(self.rollouts)
        ]
        log_probs = None
        if self.training.has_separate_sampler:
            log_probs = [rollout.aligned_log_probs() for rollout in self.rollouts]
        return {
            "prompt_ids": [row.prompt for row in self.current_rows],
            "completion_ids": [rollout.episode.ids for rollout in self.rollouts],
            "env_mask": [row.mask()[row.start :] for row in self.current_rows],
            "logprobs": log_probs,
        }

    # 2. Give trl the rewards.

    def reward(self, log_metric: Callable[[str, float], None], **_: Any) -> list[float]:
        """Return each rollout's reward, or for a control, the rewards shuffled within each group."""
        rewards = self.rewarded.drawn
        self.recorder.step.of_rewards = rewards.step_fields()
        for name, mean in rewards.components.items():
            log_metric(f"components/{name}", mean)
        return self.rewarded.rewards

    # 3. Record the groups, and settle the advantages.

    def finish_batch(self, batch: dict[str, Any], rewards: Tensor, completions: list[list[int]]) -> dict[str, Any]:
        by_group, truncated = (-1, self.num_generations), [rollout.is_truncated for rollout in self.rollouts]
        self.groups = self.recorder.record_groups(
            batch, rewards.tolist(), completions, truncated, self.rewarded.true_rewards
        )
        self.recorder.step.groups += self.rewarded.discarded_groups
        self.recorder.step.discarded_rows += self.rewarded.discarded_rows
        advantages = self.advantages(rewards.view(by_group), batch["advantages"].view(by_group))
        if self.beta:
            self.recorder.check_reference(with_reference(self.current_rows, batch), self.temperature)
        return batch | {"advantages": advantages.flatten(), EXAMPLE: torch.tensor(self.examples)}

    def advantages(self, rewards: Tensor, usual: Tensor) -> Tensor:
        """Return the advantages to train on. The tensors have a row for each group.

        `usual` is trl's: each reward less its group's mean, over the group's deviation unless the loss is dr_grpo.
        """
        # In trl 1.20, rounding gives a tied group a gradient near 1e-5, which Adam scales up to a full step.
        is_tied = torch.tensor([group.is_tied() for group in self.groups], device=usual.device)
        return usual.masked_fill(is_tied[:, None], 0)

    # 4. Take the loss. TreeTrainer cuts the learning rows into token trees, and runs trl's loss on each in turn.

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        # trl 1.20 corrects for another engine's log-probs only while it takes that engine for a vLLM of its own.
        self.use_vllm = "sampling_per_token_logps" in inputs
        try:
            return super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self.use_vllm = False

    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        """Leave out the rows without an advantage, unless a KL term gives them a gradient."""
        advantages = inputs["advantages"].tolist()
        return [row for row in sampled_rows(inputs) if self.beta or advantages[row.place]]

    def completion_log_probs(self, by_trl: Callable[[], Any], model: Any, input_ids: Tensor, width: int) -> Any:
        """Return what trl's loss needs from a forward pass: log-probs by row and token, entropies, no router loss."""
        if not self.training.replaces_forward_pass:
            return by_trl()
        log_probs = torch.zeros(len(input_ids), width, device=input_ids.device)
        if rows := [row for row in self.current_rows if row.scored]:
            cells = torch.tensor([(row.place, position - row.start) for row in rows for position in row.scored])
            log_probs = log_probs.index_put(tuple(cells.T), self.log_probs(self.model, rows, self.temperature))
        # Entropy is no part of the loss, and trl leaves a NaN out of its log.
        return log_probs, torch.full_like(log_probs, torch.nan), None

    # 5. transformers updates the adapter. `EvidenceRecorder.on_step_end` then appends the step to the event log,
    # which the proof judges with `rewards_varied_within_groups` in methods/grpo.py, and with proof/claims.py.


run = partial(train, trainer_class=TreeGRPOTrainer)
