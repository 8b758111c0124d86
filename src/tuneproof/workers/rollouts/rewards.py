"""A run's training reward, the weighted sum of its components. Trainers, the gate and `check` open it here."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tuneproof.stages.job import Job
from tuneproof.tasks.contract import Episode, Scorer, StepInfo
from tuneproof.tasks.scoring import open_scorer, weighted_sum


class Rewards(NamedTuple):
    values: list[float]
    components: dict[str, float]
    """This holds the mean of each component, where there are several."""
    timeouts: int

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
        return Rewards(weighted_sum(scores, self.weights), means if len(scores) > 1 else {}, timeouts)


@contextmanager
def open_reward(job: Job[Any]) -> Iterator[WeightedReward]:
    reward = WeightedReward({}, {})
    with ExitStack() as stack:
        for name, component in job.recipe.components.items():
            reward.scorers[name] = stack.enter_context(open_scorer(job.locate(component.scorer), job.time_limit))
            reward.weights[name] = component.weight
        yield reward
