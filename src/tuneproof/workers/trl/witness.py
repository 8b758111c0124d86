"""Mixins that make a trl trainer record evidence, from raw rewards and tensors and never from its logged averages.

They only observe. They override private methods of trl 1.20 and transformers 5.27, which is why both are pinned.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from tuneproof.proof.evidence import Alignment, Request, RewardGroup, Sample, Step, prompts_digest
from tuneproof.proof.stopping import should_stop
from tuneproof.workers.models.images import placeholder_ids
from tuneproof.workers.models.loading import evaluating
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.training.event_log import SAMPLE_ROWS, EventLog, LocalPolicy, sample_of, shows_samples
from tuneproof.workers.trl.rows import IGNORED, labelled_rows, loss_mask, sampled_rows

SAMPLER_CHECK_TOKENS = 128


@dataclass(frozen=True)
class Watch:
    """Where to record, and what is known about the run beyond the trainer's own arguments."""

    folder: Path
    on_tree: bool = False
    prompts: list[str] | None = None
    patience: int | None = None
    rendered: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    on_step: Callable[[Step], None] = lambda step: None


@dataclass
class Draft:
    """The step under way, which can span several micro-batches."""

    started: float = field(default_factory=time.monotonic)
    rows: list[TokenRow] = field(default_factory=list)
    groups: list[RewardGroup] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    loss: float = 0.0
    grad_norm: float = float("nan")
    learning_rate: float = 0.0
    applied: bool = False
    tokens: int = 0
    masked_tokens: int = 0
    components: dict[str, float] = field(default_factory=dict)
    timeouts: int = 0
    pairs: int = 0
    ties: int = 0
    stop_tokens: int = 0
    kl_sum: float | None = None
    teacher_gap: float | None = None
    alignment: Alignment | None = None
    sampler_gap: float | None = None


class Witness(Trainer):
    method: str
    is_sampling: bool | None = None
    group_size: int | None = None

    def __init__(self, *args: Any, watch: Watch | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.watch = watch or Watch(folder=Path(self.args.output_dir) / "proof")
        self.renderer = Renderer(self._tokenizer, self.model.generation_config.eos_token_id)
        self.event_log = EventLog(self.watch.folder, LocalPolicy(self.model, self.watch.on_tree))
        self.draft, self.stopped_early = Draft(), False
        self.callback_handler.callbacks.insert(1, _Steps(self))  # Right after the one that ends and saves runs.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = None
        if any(parameter.requires_grad for parameter in self.model.parameters()):
            result = super().train(*args, **kwargs)
        else:
            self.event_log.rewind_to(0)
            self.stopped_early = True
        is_exact = self.model.dtype == torch.float32 and not (self.args.bf16 or self.args.fp16 or self.args.tf32)
        request = Request(
            method=self.method,
            steps=max(self.state.max_steps, self.args.max_steps),
            precision="fp32" if is_exact else "bf16",
            group_size=self.group_size,
            samples=self.is_sampling,
            prompts=self.watch.prompts,
        )
        self.event_log.write_evidence(request, self.stopped_early, self.watch.rendered, self.watch.notes)
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.draft.loss += loss.item()
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.model.training:
            self.observe(inputs)
            if self.event_log.starting_state is None:
                self.event_log.probe_start([row.ids for row in self.draft.rows], placeholder_ids(self.model.config))
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        self.draft.grad_norm = float(norm)
        return norm

    def observe(self, inputs: dict[str, Any]) -> None:
        """Adds a batch that is about to enter the loss to the draft."""
        raise NotImplementedError

    def finish_step(self) -> Step:
        draft, number = self.draft, self.state.global_step
        shown = draft.samples or (sample_of(row, self.renderer) for row in draft.rows[:SAMPLE_ROWS])
        return Step(
            step=number,
            loss=draft.loss,
            grad_norm=draft.grad_norm,
            learning_rate=draft.learning_rate,
            applied=draft.applied,
            prompts=prompts_digest(row.prompt for row in draft.rows),
            tokens=draft.tokens,
            all_tokens=sum(len(row.ids) for row in draft.rows) + draft.masked_tokens,
            stop_tokens=draft.stop_tokens,
            groups=draft.groups,
            components=draft.components,
            timeouts=draft.timeouts,
            pairs=draft.pairs,
            ties=draft.ties,
            kl=None if draft.kl_sum is None else draft.kl_sum / max(draft.tokens, 1),
            teacher_gap=draft.teacher_gap,
            alignment=draft.alignment,
            sampler_gap=draft.sampler_gap,
            samples=list(shown) if shows_samples(number, self.state.max_steps) else [],
            seconds=round(time.monotonic() - draft.started, 3),
        )


class _Steps(TrainerCallback):
    def __init__(self, witness: Witness) -> None:
        self.witness = witness

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        self.witness.event_log.rewind_to(state.global_step)
        # On the optimizer itself: accelerate's wrapper can skip a step and say nothing.
        getattr(optimizer, "optimizer", optimizer).register_step_post_hook(self._stepped)

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        self.witness.draft.applied = not getattr(optimizer, "found_inf", False)
        self.witness.draft.learning_rate = float(optimizer.param_groups[0]["lr"])

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.witness.draft = Draft()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        witness = self.witness
        witness.event_log.add(step := witness.finish_step())
        witness.watch.on_step(step)
        if witness.watch.patience and should_stop(witness.event_log.steps, witness.watch.patience):
            witness.stopped_early = control.should_training_stop = True


class SftWitness(Witness):
    method = "sft"

    def observe(self, inputs: dict[str, Any]) -> None:
        labels = inputs["labels"][:, 1:]
        self.draft.rows += labelled_rows(inputs)
        self.draft.tokens += int((labels != IGNORED).sum())
        self.draft.stop_tokens += int(torch.isin(labels, labels.new_tensor(self.renderer.stop_ids)).sum())


class SamplingWitness(Witness):
    cut_off: list[bool] | None = None
    """A sampler that knows better than the last token which samples were truncated says so here."""

    def observe(self, inputs: dict[str, Any]) -> None:
        self.draft.rows += sampled_rows(inputs)
        self.draft.tokens += int(loss_mask(inputs).sum())

    def is_sampler_check_due(self) -> bool:
        # On the run's last samples. trl can be told to train on one generation for several steps.
        reuse = getattr(self.args, "steps_per_generation", 0) * getattr(self.args, "num_iterations", 1)
        steps = max(1, reuse / self.args.gradient_accumulation_steps)
        return self.model.training and self.state.global_step + steps >= self.state.max_steps

    def check_sampler(self, samples: list[tuple[TokenRow, list[float]]]) -> None:
        """Each sample comes with the sampler's log-probs of its scored tokens."""
        # The least likely sample: where the model is sure, even a stale sampler agrees with it.
        row, sampled = min(samples, key=lambda sample: (not sample[1], sum(sample[1][:SAMPLER_CHECK_TOKENS])))
        if not sampled:
            return
        with evaluating(self.model):
            own = plain_log_probs(
                self.model, [row._replace(scored=row.scored[:SAMPLER_CHECK_TOKENS])], self.temperature
            )
        self.draft.sampler_gap = (own - own.new_tensor(sampled[: len(own)])).abs().mean().item()


class GrpoWitness(SamplingWitness):
    method = "grpo"
    true_rewards: list[float] | None = None
    """A reward function that shuffles its rewards leaves the true ones here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group_size = self.num_generations

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        by_function = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
        # As in trl, one function may pass on a sample by returning None, so long as another scores it.
        rewards = (by_function * self.reward_weights.to(by_function.device)).nansum(1)
        self._scored = rewards.masked_fill(by_function.isnan().all(1), torch.nan).tolist(), completion_ids
        return by_function

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if not self.model.training:
            return batch
        (rewards, completions), tokens = self._scored, loss_mask(batch).sum(1).tolist()
        prompts = [row.prompt for row in sampled_rows(batch)]
        cut_off = self.cut_off or [ids[-1] not in self.eos_token_ids for ids in completions]
        spans = [slice(start, start + self.num_generations) for start in range(0, len(prompts), self.num_generations)]
        groups = [
            RewardGroup(
                prompts=len(set(map(tuple, prompts[span]))),
                rewards=rewards[span],
                true_rewards=self.true_rewards and self.true_rewards[span],
                tokens=tokens[span],
                truncated=sum(cut_off[span]),
            )
            for span in spans
        ]
        self.draft.groups += groups
        self.draft.masked_tokens += sum(map(len, completions)) - int(batch["completion_mask"].sum())
        shown = next((span for span, group in zip(spans, groups, strict=True) if group.is_informative()), spans[0])
        self.draft.samples = [
            sample_of(
                TokenRow.ending(prompts[row] + completions[row], len(completions[row])), self.renderer, rewards[row]
            )
            for row in range(len(prompts))[shown]
        ]
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        loss = super()._compute_loss(model, inputs)
        if self.beta and self.model.training:
            part = self._metrics["train"]["kl"][-1] * int(loss_mask(inputs).sum())
            self.draft.kl_sum = (self.draft.kl_sum or 0.0) + part
        return loss


class OpdWitness(SamplingWitness):
    method = "opd"
    estimated_gap: float | None
    """A loss that is not itself the divergence to the teacher leaves its share of that here."""

    def _compute_loss(self, *args: Any) -> Any:
        self.estimated_gap = None
        result = super()._compute_loss(*args)
        if self.model.training:
            part = result[0].item() if self.estimated_gap is None else self.estimated_gap
            self.draft.teacher_gap = (self.draft.teacher_gap or 0.0) + part
        return result
