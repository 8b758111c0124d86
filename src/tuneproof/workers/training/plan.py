"""Holds what a training is on any backend: its rows, their order, and its reports. Each backend subclasses it."""

import random
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from transformers import AutoConfig

from tuneproof.data.references import read_supervised
from tuneproof.errors import InputError
from tuneproof.methods.spec import SamplingSettings
from tuneproof.proof.evidence import ADAPTER, EVENTS, EVIDENCE, ROLLOUTS, START, Step, dead_components, prompts_digest
from tuneproof.proof.stopping import should_stop
from tuneproof.stages.scores import COVERAGE, REPRODUCTIONS, SCORES, Coverage, Scores
from tuneproof.stages.stage import TrainStage
from tuneproof.tasks.contract import Environment, StepInfo
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.loading import context_length
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.reproduction import TakeProbe, probe_claim, record_reproduction
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout, RolloutCollector
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.rollouts.sources import training_prompts
from tuneproof.workers.sampling.samplers import Sampler
from tuneproof.workers.training.checkpoints import step_seed
from tuneproof.workers.training.event_log import EventLog
from tuneproof.workers.training.pairs import written_pair
from tuneproof.workers.training.validation import save_snapshots


class TrainingPlan:
    """`order` lists the examples of all steps by index, and `rows` holds each one's prompt or supervised row.

    `spares` goes on where `order` ends, with the examples that may replace flat groups. Each step has its own share of
    them, so what it draws depends on no earlier step, and a resumed run needs no position in the data.
    """

    def __init__(self, stage: TrainStage, progress: Reporter, environment: Environment) -> None:
        self.stage, self.recipe, self.progress = stage, stage.recipe, progress
        settings = stage.recipe.settings
        self.renderer = Renderer.load(stage.files["model"], self.recipe.runtime.vision)
        self.config = AutoConfig.from_pretrained(stage.files["model"], trust_remote_code=False)
        self.prompt_builder = PromptBuilder(self.renderer, self.recipe.prompting, environment, stage.inputs["data"])
        self.group_size = settings.rows_per_prompt
        self.notes: dict[str, str] = {}
        if settings.samples:
            self.examples, labelled = training_prompts(stage)
            if unlabelled := len(self.examples) - labelled:
                self.notes["unlabelled"] = f"{unlabelled} of {len(self.examples)} prompts"
        else:
            self.examples = read_supervised(stage.inputs.get("demonstrations", stage.inputs["data"]))
        if isinstance(settings, SamplingSettings) and settings.samples:
            self.notes["sampling"] = f"temperature {settings.temperature:g}, top_p 1, top_k 0, repetition_penalty 1"
        if not settings.samples and (warning := self.renderer.stop_warning):
            self.notes["stop_token_warning"] = warning
            self.progress.say(f"warning: {warning}.")
        self._check_teacher()
        self.rows: dict[int, TokenRow] = {}
        scheduled, planned = self._schedule(context_length(self.config)), settings.steps * settings.batch_size
        self.order, self.spares = scheduled[:planned], scheduled[planned:]

    @property
    def most_sampled(self) -> int:
        """The most tokens that one episode can sample, which is the constant of Dr. GRPO."""
        return (self.recipe.max_new_tokens or 0) * (self.recipe.decoding.max_turns if self.recipe.decoding else 1)

    @property
    def longest(self) -> int:
        """The length of the longest scheduled row, with one reply."""
        return max(len(self.rows[index].ids) for index in self.order + self.spares) + (self.recipe.max_new_tokens or 0)

    def spares_after(self, done: int) -> list[int]:
        share = len(self.spares) // self.recipe.settings.steps
        return self.spares[done * share : (done + 1) * share]

    def step_info_after(self, done: int, draw: int = 0) -> StepInfo:
        """Each further `draw` of a step has a seed of its own."""
        seed = step_seed(self.recipe.seed, done)
        return StepInfo(step_seed(seed, draw) if draw else seed, done, self.recipe.settings.steps)

    def collect_rollouts(
        self, collector: RolloutCollector, indices: list[int], done: int, width: int = 1, draw: int = 0
    ) -> list[Rollout]:
        settings = self.recipe.settings
        assert isinstance(settings, SamplingSettings)
        prompts = [(self.examples[index], self.rows[index]) for index in indices]
        temperatures = [settings.temperature] * len(prompts)
        return collector.collect(prompts, temperatures, self.step_info_after(done, draw), width=width)

    def collector_with(self, sampler: Sampler) -> RolloutCollector:
        assert self.recipe.decoding and self.recipe.max_new_tokens
        return RolloutCollector(
            sampler, self.config, self.prompt_builder, self.recipe.decoding, self.recipe.max_new_tokens
        )

    def prompt_digests(self, taken: Sequence[Step]) -> list[str]:
        """Return the digest of each step's planned prompts, with a spare for each group that it discarded."""
        size = self.recipe.settings.batch_size
        batches = [self.order[start : start + size] for start in range(0, len(self.order), size)]
        for done, (batch, step) in enumerate(zip(batches, taken, strict=False)):
            batch += self.spares_after(done)[: len(step.discarded_groups)]
        return [prompts_digest(self.rows[index].prompt for index in batch * self.group_size) for batch in batches]

    def rendered_prompt(self) -> dict[str, Any]:
        """Return the probe's fields that let the evaluator show that it renders a prompt as the trainer does."""
        example, renderer = self.examples[self.order[0]], self.prompt_builder.renderer
        tools = list(self.prompt_builder.tools(example))
        ids = renderer.prompt(example.messages, tools)
        return {"messages": list(example.messages), "tools": tools, "thinking": renderer.thinking, "prompt_ids": ids}

    def check_loaded(self, role: str, take_probe: TakeProbe) -> None:
        """If the run's "parent" or "teacher" is another run, hold the model that was loaded for it to its probe."""
        if role in self.stage.inputs:
            record_reproduction(self.stage, role, probe_claim(self.stage.inputs[role], take_probe))

    def after_step(self, event_log: EventLog) -> bool:
        """Report the step that was just logged, save a snapshot if one is due, and return whether to stop early."""
        step = event_log.steps[-1]
        parts = {f"({name})": mean for name, mean in step.components.items()}
        values = {"reward": fmean(step.rewards), **parts} if step.rewards else {"loss": step.loss}
        self.progress.advance("step", step.step, self.recipe.settings.steps, **values)
        save_snapshots(self.stage, event_log)
        return should_stop(event_log.steps, self.recipe.settings.steps_to_show_signal)

    def outputs(self, steps: list[Step], resumed: int) -> Outputs:
        if len(steps) < self.recipe.settings.steps:
            self.progress.say(f"stopped after step {len(steps)} of {self.recipe.settings.steps}")
        if warning := dead_components(steps):
            self.progress.say(f"warning: {warning}. See what they get with `tuneproof check --sample`.")
        files = [ADAPTER, START, EVIDENCE, EVENTS, ROLLOUTS, REPRODUCTIONS]
        return Outputs(files, earlier_seconds=sum(step.seconds for step in steps[:resumed]))

    def _check_teacher(self) -> None:
        if written := self.stage.inputs.get("demonstrations"):
            self.notes["demonstrations"] = str(coverage := Coverage.read(written / COVERAGE))
            if not (coverage.solved or coverage.unverified):
                raise InputError(
                    f"runs.{self.stage.label.run}.teacher: {coverage}. Raise `attempts`, or choose another."
                )
        if self.stage.compared and all((folder / SCORES).exists() for folder in self.stage.compared):
            teacher, student = (Scores.read(folder / SCORES).score for folder in self.stage.compared)
            if teacher <= student:
                self.notes["warning"] = f"the teacher scores {teacher:.1%}, no better than the student's {student:.1%}"
                self.progress.say(f"warning: {self.notes['warning']}")

    def _schedule(self, context: float) -> list[int]:
        settings = self.recipe.settings

        def fits(index: int) -> bool:
            example, builder = self.examples[index], self.prompt_builder
            if settings.samples:
                self.rows[index] = builder.prompt(example)
            else:
                self.rows[index] = builder.supervised_row(example, settings.teaches_all_turns)
            rows: Sequence[TokenRow] = [self.rows[index]]
            rows = written_pair(builder, example, settings) or rows
            return max(len(row.ids) for row in rows) + (self.recipe.max_new_tokens or 0) <= context

        length = settings.steps * settings.batch_size * settings.most_draws
        order, too_long = schedule(len(self.examples), length, self.recipe.seed, fits)
        if not order:
            raise InputError(
                f"tasks.{self.stage.label.task}: no training example fits the model's {context} tokens with its reply. "
                "Shorten the examples, or lower `max_new_tokens`."
            )
        if too_long:
            self.notes["rows_too_long"] = str(too_long)
            self.progress.say(f"left out {too_long} examples that do not fit the model's {context} tokens")
        return order


def schedule(examples: int, length: int, seed: int, fits: Callable[[int], bool]) -> tuple[list[int], int]:
    """Return `length` indices from epochs that are each shuffled anew, or none if none fits, and how many did not."""
    generator, fits = random.Random(seed), cache(fits)
    order: list[int] = []
    passed_over: set[int] = set()
    while len(order) < length and len(passed_over) < examples:
        for index in generator.sample(range(examples), examples):
            if len(order) == length:
                break
            if fits(index):
                order.append(index)
            else:
                passed_over.add(index)
    return order, len(passed_over)
