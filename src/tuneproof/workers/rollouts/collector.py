"""Samples a task's episodes from a model, turn by turn. Training, evaluation and `check` all sample through here."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Protocol

from tuneproof.data.example import Example, Message, ToolCall
from tuneproof.stages.recipes import Decoding
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.replies import read_turn
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.models.vision import placeholder_ids
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.completions import Completion, DecodingRules, matcher_for
from tuneproof.workers.sampling.samplers import Sampler

SEED_BITS = 62
"""vLLM takes a signed 64-bit seed."""


@dataclass
class Turn:
    """One turn of the model, which begins at position `start` of its rollout's row."""

    start: int
    completion: Completion
    answers: Sequence[Message] = ()
    """The environment's messages between this turn and the next. The last turn has none."""
    calls: Sequence[ToolCall] = ()
    """The turn's calls, if the environment answered them."""


@dataclass
class Rollout:
    """One sampled episode: as messages for the scorers, and as tokens for the trainer."""

    episode: Episode
    row: TokenRow
    """The sampled ids and the environment's between them. Only the model's own choices are scored."""
    temperature: float
    log_probs: list[float] = field(default_factory=list)
    """The sampler's log-probs of the row's scored tokens."""
    turns: list[Turn] = field(default_factory=list)
    lineage: tuple[int, ...] = ()
    """The index of its prompt and then, for each turn that branched, its index among its siblings."""

    @property
    def is_truncated(self) -> bool:
        return self.episode.ending == "truncated"

    @property
    def tokens(self) -> tuple[int, int]:
        """How many tokens the model read and wrote."""
        written = sum(len(turn.completion.ids) for turn in self.turns)
        return len(self.row.ids) - written, written

    def learning_row(self, mask_truncated: bool) -> TokenRow:
        """Return the row as it enters the loss."""
        return self.row._replace(scored=()) if mask_truncated and self.is_truncated else self.row

    def branch(self, index: int) -> "Rollout":
        episode = replace(self.episode, turns=[*self.episode.turns], exchanges=[*self.episode.exchanges])
        return Rollout(episode, self.row, self.temperature, [*self.log_probs], [*self.turns], (*self.lineage, index))

    def aligned_log_probs(self) -> list[float]:
        """Return the sampler's log-prob of each token after the prompt, with 0 where the model did not choose."""
        return self.aligned(dict(zip(self.row.scored, self.log_probs, strict=True)))

    def aligned(self, by_position: dict[int, float]) -> list[float]:
        """Return a value for each token after the prompt, with 0 where `by_position` has none."""
        return [by_position.get(position, 0.0) for position in range(self.row.start, len(self.row.ids))]

    def train_only_on(self, positions: Collection[int]) -> None:
        by_position = dict(zip(self.row.scored, self.log_probs, strict=True))
        self.row = self.row._replace(scored=sorted(positions))
        self.log_probs = [by_position[position] for position in self.row.scored]


class Played(Protocol):
    episode: Episode

    @property
    def tokens(self) -> tuple[int, int] | None:
        """How many tokens the model read and wrote, if that is known."""


class Collector(Protocol):
    """Plays episodes for a stage that needs only their text, so that its model may be one without a tokenizer.

    prompt = collector.prompt(example)  # Its form is the collector's own.
    collector.collect([(example, prompt)], [0.0], StepInfo())[0].episode.reply
    """

    max_turns: int

    def prompt(self, example: Example, messages: Sequence[Message] | None = None, prefill: str = "") -> Any: ...

    def lack_of_room(self, prompt: Any) -> str | None:
        """Say by how much the prompt and a turn of full length pass the model's context, if they do."""

    def collect(
        self,
        prompts: Sequence[tuple[Example, Any]],
        temperatures: Sequence[float],
        step_info: StepInfo,
        on_turn: Callable[[], None] = ...,
    ) -> Sequence[Played]: ...


class RolloutCollector:
    """Lets the model and the task's environment take turns until every episode has ended. For one GRPO group:

    prompt = (example, collector.prompt_builder.prompt(example))
    group = collector.collect([prompt] * 8, temperatures=[1.0] * 8, step_info=StepInfo(seed=0))
    group[0].episode.reply  # The reward scores this text,
    group[0].row.scored  # and the tokens at these positions of `row.ids` carry the loss.
    """

    def __init__(
        self, sampler: Sampler, config: Any, prompt_builder: PromptBuilder, decoding: Decoding, max_new_tokens: int
    ) -> None:
        self.sampler, self.prompt_builder, self.max_turns = sampler, prompt_builder, decoding.max_turns
        renderer = prompt_builder.reader
        vocab_size = config.get_text_config().vocab_size
        self.rules = DecodingRules(
            max_new_tokens=max_new_tokens,
            stop_ids=renderer.stop_ids,
            stop=decoding.stop,
            text=renderer.text,
            spelt=renderer.spelt,
            closing=renderer.format.closing,
            matcher=decoding.constraint and matcher_for(decoding.constraint, renderer, vocab_size),
            banned=placeholder_ids(config) if renderer.processor else (),
        )

    def collect(
        self,
        prompts: Sequence[tuple[Example, TokenRow]],
        temperatures: Sequence[float],
        step_info: StepInfo,
        on_turn: Callable[[], None] = lambda: None,
        width: int = 1,
    ) -> list[Rollout]:
        """Return a rollout for each prompt. With a `width`, turns branch that many ways, and it returns the leaves."""
        environment = self.prompt_builder.environment
        seeds = random.Random(step_info.seed)
        rollouts = running = [
            Rollout(Episode(example), row, temperature, lineage=(index,))
            for index, ((example, row), temperature) in enumerate(zip(prompts, temperatures, strict=True))
        ]
        for turn in range(1, self.max_turns + 1):
            if width > 1 and (turn == 1 or environment.can_branch):
                parents = {rollout.lineage for rollout in running}
                ended = [rollout for rollout in rollouts if rollout.lineage not in parents]
                running = [rollout.branch(index) for rollout in running for index in range(width)]
                rollouts = sorted(ended + running, key=lambda rollout: rollout.lineage)
            # The model takes its turn.
            completions = [
                Completion(self.rules, rollout.temperature, seeds.getrandbits(SEED_BITS)) for rollout in running
            ]
            self.sampler.complete([rollout.row for rollout in running], completions, on_turn)
            for rollout, completion in zip(running, completions, strict=True):
                self._add_turn(rollout, completion)
            # The environment answers each turn that was not cut off. No answer, as in a plain task, ends the episode.
            waiting = [rollout for rollout in running if rollout.episode.ending == "finished"]
            all_answers = environment.advance([rollout.episode for rollout in waiting], step_info)
            running = []
            for rollout, answers in zip(waiting, all_answers, strict=True):
                if answers and self._add_answers(rollout, answers):
                    running.append(rollout)
            if not running:
                break
        for rollout in rollouts:
            rollout.episode.ids = rollout.row.ids[rollout.row.start :]
        environment.finish([rollout.episode for rollout in rollouts], step_info)
        return rollouts

    def prompt(self, example: Example, messages: Sequence[Message] | None = None, prefill: str = "") -> TokenRow:
        return self.prompt_builder.prompt(example, messages, prefill)

    def lack_of_room(self, prompt: TokenRow) -> str | None:
        sizes = f"has {len(prompt.ids)} tokens, and with {self.rules.max_new_tokens} new ones"
        return None if self.has_room_after(prompt) else f"{sizes} passes the model's {self.sampler.context}"

    def has_room_after(self, row: TokenRow) -> bool:
        """Return whether a turn of full length still fits into the model's context."""
        return len(row.ids) + self.rules.max_new_tokens <= self.sampler.context

    def _add_turn(self, rollout: Rollout, completion: Completion) -> None:
        rollout.turns.append(Turn(len(rollout.row.ids), completion))
        rollout.row = rollout.row.plus(completion.ids, completion.is_free)
        rollout.log_probs += compress(completion.log_probs, completion.is_free)
        text = self.prompt_builder.text(rollout.episode.example, completion.ids)
        if (before_stop := self.rules.cut(text)) is not None:
            text = before_stop
        may_call_tools = self.prompt_builder.environment.tools and completion.has_stopped
        rollout.episode.turns.append(read_turn(text) if may_call_tools else Message(role="assistant", content=text))
        rollout.episode.ending = "finished" if completion.has_stopped else "truncated"

    def _add_answers(self, rollout: Rollout, answers: list[Message]) -> bool:
        """Add the environment's answers and return True, unless the model has no turn left or no room for one."""
        if len(rollout.turns) == self.max_turns:
            rollout.episode.ending = "out of turns"
            return False
        row, renderer, calls = rollout.row, self.prompt_builder.renderer, rollout.episode.turns[-1].tool_calls
        if row.ids[-1] not in self.rules.stop_ids:  # A stop string ended the turn, but the template wants its token.
            row = row.plus([renderer.stop_after(calls)])
        row = row.plus(renderer.bridge(answers, calls))
        if not self.has_room_after(row):
            rollout.episode.ending = "truncated"
            return False
        rollout.row = row
        rollout.episode.turns += answers
        rollout.turns[-1].answers, rollout.turns[-1].calls = answers, calls
        return True
