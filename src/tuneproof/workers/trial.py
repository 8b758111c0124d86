"""Samples and rewards a few groups as GRPO would, without training."""

import random
from typing import Any

from tuneproof.errors import InputError
from tuneproof.recipe.stage import Job
from tuneproof.tasks.contract import Moment
from tuneproof.tasks.example import read_examples
from tuneproof.workers.engine import AnyEngine, player_for
from tuneproof.workers.playing import Rollout
from tuneproof.workers.rewarding import open_reward
from tuneproof.workers.worlds import world_for


def sample_groups(
    job: Job[Any], engine: AnyEngine, count: int, group_size: int, temperature: float
) -> tuple[list[Rollout], list[float]]:
    recipe, examples = job.recipe, read_examples(job.inputs["data"])
    with world_for(job) as world, open_reward(job) as score:
        player = player_for(job, engine, world)
        chosen = [examples[index] for index in random.Random(0).sample(range(len(examples)), min(count, len(examples)))]
        rows = [(example, player.script.prompt(example)) for example in chosen]
        if not (rows := [one for one in rows if len(one[1].ids) + recipe.max_new_tokens <= player.sampler.context]):
            raise InputError(f"tasks.{job.label.task}: no sampled prompt fits the model. Lower `max_new_tokens`.")
        prompts = [one for one in rows for _ in range(group_size)]
        rollouts = player.play(prompts, [temperature] * len(prompts), Moment())
        return rollouts, score([rollout.episode for rollout in rollouts], Moment()).values
