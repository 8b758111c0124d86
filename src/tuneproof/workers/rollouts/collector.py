"""Plays a task's episodes with a model. Training, evaluation and `check` all go through here."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tuneproof.data.example import Example, Message
from tuneproof.stages.recipes import Decoding
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.replies import read_turn
from tuneproof.workers.models.images import placeholder_ids
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.completions import Completion, DecodingRules, matcher_for
from tuneproof.workers.sampling.samplers import Sampler

SEED_BITS = 62
"""vLLM takes a signed 64-bit seed."""


@dataclass
class Turn:
    start: int
    """Its position in the rollout's row."""
    completion: Completion
    answers: Sequence[Message] = ()
    """The environment's, if another turn followed."""


@dataclass
class Rollout:
    episode: Episode
    row: TokenRow
    """This holds the sampled ids and the environment's between them. Only the model's own choices are scored."""
    temperature: float
    log_probs: list[float] = field(default_factory=list)
    """The sampler's, for each scored token."""
    turns: list[Turn] = field(default_factory=list)
    lineage: tuple[int, ...] = ()
    """The index of its prompt, and then for each turn, its place among its siblings."""

    def child(self, place: int) -> "Rollout":
        episode = replace(self.episode, turns=[*self.episode.turns], exchanges=[*self.episode.exchanges])
        return Rollout(episode, self.row, self.temperature, [*self.log_probs], [*self.turns], (*self.lineage, place))

    def aligned_log_probs(self) -> list[float]:
        """For each token after the prompt, with 0 where the model did not choose."""
        return self.aligned(dict(zip(self.row.scored, self.log_probs, strict=True)))

    def aligned(self, values: dict[int, float]) -> list[float]:
        return [values.get(position, 0.0) for position in range(self.row.start, len(self.row.ids))]

    def train_only_on(self, positions: Collection[int]) -> None:
        """Only these carry loss from now on."""
        own = dict(zip(self.row.scored, self.log_probs, strict=True))
        self.row, self.log_probs = self.row._replace(scored=sorted(positions)), [own[at] for at in sorted(positions)]


class RolloutCollector:
    def __init__(
        self, sampler: Sampler, config: Any, prompt_builder: PromptBuilder, decoding: Decoding, max_new_tokens: int
    ) -> None:
        self.sampler, self.prompt_builder, self.max_turns = sampler, prompt_builder, decoding.max_turns
        renderer, width = prompt_builder.renderer, config.get_text_config().vocab_size
        self.rules = DecodingRules(
            max_new_tokens=max_new_tokens,
            stop_ids=renderer.stop_ids,
            stop=decoding.stop,
            text=renderer.text,
            matcher=decoding.constraint and matcher_for(decoding.constraint, renderer, width),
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
        """With a `width`, each turn has that many siblings, and these are the tree's leaves, in order."""
        rollouts = playing = [
            Rollout(Episode(example), row, temperature, lineage=(place,))
            for place, ((example, row), temperature) in enumerate(zip(prompts, temperatures, strict=True))
        ]
        environment, seeds = self.prompt_builder.environment, random.Random(step_info.seed)
        for turn in range(1, self.max_turns + 1):
            if width > 1 and (turn == 1 or environment.can_branch):
                parents = {one.lineage for one in playing}
                playing = [one.child(place) for one in playing for place in range(width)]
                ended = [one for one in rollouts if one.lineage not in parents]
                rollouts = sorted(ended + playing, key=lambda one: one.lineage)
            self._take_turns(playing, seeds, on_turn)
            playing = [one for one in playing if one.episode.ending == "finished"]
            answers = zip(playing, environment.advance([one.episode for one in playing], step_info), strict=True)
            if not (playing := [one for one, turns in answers if turns and self._go_on(one, turns, turn)]):
                break
        for rollout in rollouts:
            rollout.episode.ids = rollout.row.ids[rollout.row.start :]
        environment.finish([rollout.episode for rollout in rollouts], step_info)
        return rollouts

    def _take_turns(self, rollouts: Sequence[Rollout], seeds: random.Random, on_turn: Callable[[], None]) -> None:
        completions = [Completion(self.rules, one.temperature, seeds.getrandbits(SEED_BITS)) for one in rollouts]
        self.sampler.complete([rollout.row for rollout in rollouts], completions, on_turn)
        for rollout, completion in zip(rollouts, completions, strict=True):
            self._add_turn(rollout, completion)

    def _add_turn(self, rollout: Rollout, completion: Completion) -> None:
        rollout.turns.append(Turn(len(rollout.row.ids), completion))
        rollout.row = rollout.row.plus(completion.ids, completion.is_free)
        rollout.log_probs += [
            value for value, free in zip(completion.log_probs, completion.is_free, strict=True) if free
        ]
        text = self.rules.text(completion.ids)
        text = text if (cut := self.rules.cut(text)) is None else cut
        has_tools = self.prompt_builder.environment.tools and completion.has_stopped
        rollout.episode.turns.append(read_turn(text) if has_tools else Message(role="assistant", content=text))
        rollout.episode.ending = "finished" if completion.has_stopped else "truncated"

    def _go_on(self, rollout: Rollout, turns: list[Message], turn: int) -> bool:
        """Adds the environment's answer, if the model has a turn left and room for it."""
        if turn == self.max_turns:
            rollout.episode.ending = "out of turns"
            return False
        stops = self.rules.stop_ids
        bridge = [stops[0]] * (rollout.row.ids[-1] not in stops) + self.prompt_builder.renderer.bridge(turns)
        if len(rollout.row.ids) + len(bridge) + self.rules.max_new_tokens > self.sampler.context:
            rollout.episode.ending = "truncated"
            return False
        rollout.row = rollout.row.plus(bridge)
        rollout.episode.turns += turns
        rollout.turns[-1].answers = turns
        return True
