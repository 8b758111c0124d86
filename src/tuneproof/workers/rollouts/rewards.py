"""A run's training reward, the weighted sum of its components. Whatever samples for a run opens it here."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tuneproof.proof.evidence import is_flat
from tuneproof.stages.recipes import REWARDING
from tuneproof.stages.stage import GateStage, TeachStage, TrainStage
from tuneproof.tasks.contract import Episode, Score, Scorer, StepInfo
from tuneproof.tasks.scoring import weighted_sum
from tuneproof.workers.rollouts.scorers import open_stage_scorer


class Rewards(NamedTuple):
    values: list[float]
    components: dict[str, float]
    """The mean of each component, where there are several."""
    timeouts: int
    flat_components: tuple[str, ...] = ()
    """Those of several components that varied among the samples of no prompt."""

    def joined(self, later: "Rewards") -> "Rewards":
        """Return the rewards of both batches as those of one. Each batch's means count by its size."""
        means = {}
        for name in self.components | later.components:
            given = [batch for batch in (self, later) if name in batch.components]
            total = sum(batch.components[name] * len(batch.values) for batch in given)
            means[name] = total / sum(len(batch.values) for batch in given)
        flat = tuple(name for name in self.flat_components if name in later.flat_components)
        return Rewards(self.values + later.values, means, self.timeouts + later.timeouts, flat)

    def step_fields(self) -> dict[str, Any]:
        """Return what a `Step` records of these, beside its groups."""
        return {"components": self.components, "flat_components": self.flat_components, "timeouts": self.timeouts}

    def shuffled(self, group_size: int, seed: int) -> list[float]:
        """Return the values shuffled within each group, for a control run."""
        generator = random.Random(seed)
        groups = [self.values[start : start + group_size] for start in range(0, len(self.values), group_size)]
        return [value for group in groups for value in generator.sample(group, group_size)]


class WeightedReward(NamedTuple):
    scorers: dict[str, Scorer]
    weights: dict[str, float]

    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> Rewards:
        scores = {name: scorer(episodes, step_info) for name, scorer in self.scorers.items()}
        given = {name: [score.value for score in scores[name] if score.value is not None] for name in scores}
        means = {name: sum(values) / len(values) for name, values in given.items() if values}
        timeouts = sum(any(score.timed_out for score in parts) for parts in zip(*scores.values(), strict=True))
        values = weighted_sum(scores, self.weights)
        if len(scores) == 1:
            return Rewards(values, {}, timeouts)
        return Rewards(values, means, timeouts, tuple(name for name in scores if not _varies(scores[name], episodes)))


def _varies(scores: Sequence[Score], episodes: Sequence[Episode]) -> bool:
    """Return whether the scores differ among some prompt's samples. With one sample of each, all are compared."""
    by_prompt: dict[str, list[float]] = {}
    for score, episode in zip(scores, episodes, strict=True):
        by_prompt.setdefault(episode.example.id, []).append(score.value or 0.0)
    groups = list(by_prompt.values())
    if min(map(len, groups), default=0) == 1:
        groups = [[value for group in groups for value in group]]
    return not all(map(is_flat, groups))


@contextmanager
def open_reward(stage: TrainStage | GateStage | TeachStage) -> Iterator[WeightedReward]:
    reward = WeightedReward({}, {})
    with ExitStack() as stack:
        for name, component in stage.recipe.components.items():
            reward.scorers[name] = stack.enter_context(open_stage_scorer(stage, component.scorer, REWARDING))
            reward.weights[name] = component.weight
        yield reward
