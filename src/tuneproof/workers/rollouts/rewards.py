"""A run's training reward, from its components."""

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
    """The mean of each, where there are several."""
    timeouts: int

    def shuffled(self, group_size: int, seed: int) -> list[float]:
        """Within each group, for a control."""
        generator, starts = random.Random(seed), range(0, len(self.values), group_size)
        return [value for at in starts for value in generator.sample(self.values[at : at + group_size], group_size)]


class WeightedReward(NamedTuple):
    scorers: dict[str, Scorer]
    weights: dict[str, float]

    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> Rewards:
        scores = {name: score(episodes, step_info) for name, score in self.scorers.items()}
        given = {name: [one.value for one in own if one.value is not None] for name, own in scores.items()}
        return Rewards(
            values=weighted_sum(scores, self.weights),
            components={name: sum(own) / len(own) for name, own in given.items() if own and len(scores) > 1},
            timeouts=sum(any(one.timed_out for one in parts) for parts in zip(*scores.values(), strict=True)),
        )


@contextmanager
def open_reward(job: Job[Any]) -> Iterator[WeightedReward]:
    parts = job.recipe.components
    with ExitStack() as stack:
        yield WeightedReward(
            {
                name: stack.enter_context(open_scorer(job.locate(one.scorer), job.time_limit))
                for name, one in parts.items()
            },
            {name: part.weight for name, part in parts.items()},
        )
