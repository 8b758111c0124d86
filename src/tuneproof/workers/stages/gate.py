"""Samples and rewards a few groups as GRPO would, without training."""

import random
from typing import Any

from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.stages.job import Job
from tuneproof.stages.receipts import GATE_OPEN
from tuneproof.stages.recipes import GateRecipe
from tuneproof.tasks.contract import StepInfo
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.engine import AnyEngine, collector_for, engine_for
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.rollouts.rewards import open_reward


def run(job: Job[GateRecipe], progress: Reporter) -> Outputs:
    recipe, engine = job.recipe, engine_for(job)
    _, rewards = sample_groups(job, engine, recipe.prompts, recipe.group_size, recipe.temperature)
    # A reward that is no number is a fault for the proof to name, and no reason to skip.
    earned = sum(not reward <= 0 for reward in rewards)
    progress.say(f"{earned} of {len(rewards)} samples earned a reward" + ", so the run is skipped" * (not earned))
    return Outputs([], chosen=GATE_OPEN if earned else None)


def sample_groups(
    job: Job[Any], engine: AnyEngine, count: int, group_size: int, temperature: float
) -> tuple[list[Rollout], list[float]]:
    recipe, examples = job.recipe, read_examples(job.inputs["data"])
    with environment_for(job) as world, open_reward(job) as score:
        collector = collector_for(job, engine, world)
        chosen = [examples[index] for index in random.Random(0).sample(range(len(examples)), min(count, len(examples)))]
        rows = [(example, collector.prompt_builder.prompt(example)) for example in chosen]
        if not (rows := [one for one in rows if len(one[1].ids) + recipe.max_new_tokens <= collector.sampler.context]):
            raise InputError(f"tasks.{job.label.task}: no sampled prompt fits the model. Lower `max_new_tokens`.")
        prompts = [one for one in rows for _ in range(group_size)]
        rollouts = collector.collect(prompts, [temperature] * len(prompts), StepInfo())
        return rollouts, score([rollout.episode for rollout in rollouts], StepInfo()).values
