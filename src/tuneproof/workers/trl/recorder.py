"""Records a trl trainer's evidence, from raw rewards and tensors and never from its logged averages.

The recorder only observes. The pipeline's trainers use it, and so do those that `with_proof` wraps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import ProcessorMixin, TrainerCallback

from tuneproof.proof.evidence import START, Alignment, Leads, Request, RewardGroup, Sample, Step
from tuneproof.workers.models.loading import evaluating
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.models.vision import placeholder_ids
from tuneproof.workers.training.event_log import COMPARED_TOKENS, EventLog, LoggedSample, consecutive, reward_groups
from tuneproof.workers.training.policy import LocalPolicy
from tuneproof.workers.training.work_clock import WorkClock
from tuneproof.workers.trl.overrides import TrainerOverrides
from tuneproof.workers.trl.rows import IGNORED, labelled_rows, loss_mask, sampled_rows


@dataclass
class StepInProgress:
    """A step's arguments for `EventLog.end_step`, gathered over its micro-batches."""

    rows: list[TokenRow] = field(default_factory=list)
    discarded_rows: list[TokenRow] = field(default_factory=list)
    groups: list[RewardGroup] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    loss: float = 0.0
    grad_norm: float = float("nan")
    learning_rate: float = 0.0
    applied: bool = False
    tokens: int = 0
    tokens_beyond_rows: int = 0
    """The number of the step's tokens that `rows` lack, such as those of a completion that trl masked."""
    of_rewards: dict[str, Any] = field(default_factory=dict)
    """The `step_fields` of its rewards."""
    pairs: int = 0
    ties: int = 0
    stop_tokens: int = 0
    kl_sum: float | None = None
    teacher_gap: float | None = None
    rounding_gap: float | None = None
    alignment: Alignment | None = None
    sampler_gap: float | None = None
    sampler_leads: Leads | None = None
    reference_leads: Leads | None = None


@dataclass(eq=False)
class EvidenceRecorder(TrainerCallback):
    """The trainer tells this what a step holds. When the step ends, this appends it to the event log in `folder`."""

    trainer: Any
    folder: Path
    method: str
    on_tree: bool = False
    group_size: int | None = None
    is_on_policy: bool | None = None
    prompts: Callable[[Sequence[Step]], list[str]] | None = None
    """Given the steps that were taken, this plans their prompts. With the two fields above, that is the `Request`."""
    rendered: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    stopped_early: bool = False

    def __post_init__(self) -> None:
        self.model, processor = self.trainer.model, self.trainer.processing_class
        tokenizer = processor.tokenizer if isinstance(processor, ProcessorMixin) else processor
        self.renderer = Renderer(tokenizer, self.model.generation_config.eos_token_id)
        args, policy = self.trainer.args, LocalPolicy(self.model, self.on_tree, self.folder / START)
        is_exact = self.model.dtype == torch.float32 and not (args.bf16 or args.fp16 or args.tf32)
        clock = WorkClock(cards=int(self.model.device.type != "cpu"))
        self.event_log = EventLog(self.folder, policy, self.renderer, "fp32" if is_exact else "bf16", clock)
        self.step = StepInProgress()
        self.trainer.callback_handler.callbacks.insert(1, self)  # Right after the one that ends and saves runs.

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        self.event_log.rewind_to(state.global_step)
        # The hook is on the optimizer itself: accelerate's wrapper can skip a step and say nothing.
        getattr(optimizer, "optimizer", optimizer).register_step_post_hook(self._record_update)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.step = StepInProgress()
        self.event_log.begin_step()

    def is_sampler_check_due(self) -> bool:
        """Return whether the next samples are the run's last. trl can train on one generation for several steps."""
        args, state = self.trainer.args, self.trainer.state
        micro_batches = getattr(args, "steps_per_generation", 0) * getattr(args, "num_iterations", 1)
        steps = max(1, micro_batches / args.gradient_accumulation_steps)
        return self.model.training and state.global_step + steps >= state.max_steps

    def check_sampler(self, samples: Sequence[LoggedSample], temperature: float) -> None:
        """Compare the model with its sampler. Each sample comes with the sampler's log-probs of its scored tokens."""
        # The least likely sample is taken: where the model is sure, even a stale sampler agrees with it.
        row, sampled = min(samples, key=lambda sample: (not sample[1], sum(sample[1][:COMPARED_TOKENS])))
        if not sampled:
            return
        row = row._replace(scored=row.scored[:COMPARED_TOKENS])
        with self.event_log.clock.paused(), evaluating(self.model):
            current = plain_log_probs(self.model, [row], temperature)
        self.step.sampler_gap = (current - current.new_tensor(sampled[: len(current)])).abs().mean().item()
        self.step.sampler_leads = self.event_log.leads_of(samples, temperature)

    def check_reference(self, samples: Sequence[LoggedSample], temperature: float = 1.0) -> None:
        """Before the first update, compare the model with the reference whose log-probs come with the samples."""
        if not self.event_log.steps:
            self.step.reference_leads = self.event_log.leads_of(samples, temperature)

    def record_groups(
        self,
        batch: dict[str, Any],
        rewards: list[float],
        completions: list[list[int]],
        truncated: list[bool],
        true_rewards: list[float] | None = None,
    ) -> list[RewardGroup]:
        """Record and return GRPO's groups, and keep one as the step's samples. A control gives its `true_rewards`."""
        # Where trl masks a completion, its row lacks the tokens.
        rows = [row._replace(ids=row.prompt + ids) for row, ids in zip(sampled_rows(batch), completions, strict=True)]
        members = consecutive(len(rows), self.trainer.num_generations)
        groups = reward_groups(members, rows, rewards, truncated, true_rewards)
        self.step.groups += groups
        self.step.tokens_beyond_rows += sum(map(len, completions)) - int(batch["completion_mask"].sum())
        self.step.samples = self.event_log.group_samples(groups, members, rows)
        return groups

    def record_batch(self, inputs: dict[str, Any]) -> None:
        """Record a micro-batch, of SFT's labels or of samples, that is about to enter the loss."""
        if "completion_ids" in inputs:
            self.step.rows += sampled_rows(inputs)
            self.step.tokens += int(loss_mask(inputs).sum())
        else:
            labels = inputs["labels"][:, 1:]
            self.step.rows += labelled_rows(inputs)
            self.step.tokens += int((labels != IGNORED).sum())
            self.step.stop_tokens += int(torch.isin(labels, labels.new_tensor(self.renderer.stop_ids)).sum())
        self.probe_start_once(self.step.rows)

    def probe_start_once(self, rows: list[TokenRow]) -> None:
        if self.event_log.starting_state is None:
            self.event_log.probe_start([row.ids for row in rows], placeholder_ids(self.model.config))

    def record_kl(self, mean_kl: float, inputs: dict[str, Any]) -> None:
        self.step.kl_sum = (self.step.kl_sum or 0.0) + mean_kl * int(loss_mask(inputs).sum())

    def record_teacher_gap(self, share: Tensor) -> None:
        """Add a micro-batch's share of the step's mean divergence to the teacher."""
        self.step.teacher_gap = (self.step.teacher_gap or 0.0) + share.item()

    def _record_update(self, optimizer: Any, *_: Any) -> None:
        self.step.applied = not getattr(optimizer, "found_inf", False)
        self.step.learning_rate = float(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        fields = dict(vars(self.step))
        kl_sum, of_rewards = fields.pop("kl_sum"), fields.pop("of_rewards")
        kl = None if kl_sum is None else kl_sum / max(self.step.tokens, 1)
        self.event_log.end_step(state.global_step, state.max_steps, kl=kl, **of_rewards, **fields)

    def write_evidence(self) -> None:
        args = self.trainer.args
        request = Request(
            method=self.method,
            steps=max(self.trainer.state.max_steps, args.max_steps),
            precision=self.event_log.precision,
            group_size=self.group_size,
            samples=self.is_on_policy,
            prompts=self.prompts(self.event_log.steps) if self.prompts else None,
        )
        self.event_log.write_evidence(request, self.stopped_early, self.rendered, self.notes)


class RecordedTrainer(TrainerOverrides):
    """The base of a trainer with a `recorder`. It records each step's loss, and the evidence at the end."""

    recorder: EvidenceRecorder

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = None
        if any(parameter.requires_grad for parameter in self.model.parameters()):
            result = super().train(*args, **kwargs)
        else:  # trl would crash, but evidence without steps lets the proof say that the adapter was frozen.
            self.recorder.event_log.rewind_to(0)
            self.recorder.stopped_early = True
        self.recorder.write_evidence()
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.recorder.step.loss += loss.item()
        return loss
