"""The gate stage: samples and rewards a few groups as GRPO would, and has the run skipped if none earns a reward."""

import random

from tuneproof.data.references import read_prompts
from tuneproof.errors import InputError
from tuneproof.stages.scores import REPRODUCTIONS
from tuneproof.stages.stage import GateStage, TrainStage
from tuneproof.tasks.contract import StepInfo
from tuneproof.tuning import gates
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.engine import Engine, collector_for, engine_for
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.rollouts.rewards import Rewards, open_reward


def run(stage: GateStage, progress: Reporter) -> Outputs:
    recipe = stage.recipe
    rewards = sample_groups(stage, engine_for(stage), recipe.prompts, recipe.group_size, recipe.temperature)[1].values
    earned = gates.rewarded_samples(rewards)
    progress.say(f"{earned} of {len(rewards)} samples earned a reward{'' if earned else ', so the run is skipped'}")
    return Outputs([REPRODUCTIONS], chosen=gates.outcome(rewards))


def sample_groups(
    stage: GateStage | TrainStage, engine: Engine, count: int, group_size: int, temperature: float
) -> tuple[list[Rollout], Rewards]:
    """Return the rollouts and rewards of up to `count` groups, one group after another. `check` uses this too."""
    examples = read_prompts(stage.inputs["data"], stage.recipe.prompting.pools_references)
    chosen = [examples[index] for index in random.Random(0).sample(range(len(examples)), min(count, len(examples)))]
    with environment_for(stage) as environment, open_reward(stage) as reward:
        collector = collector_for(stage, engine, environment)
        rows = [(example, collector.prompt_builder.prompt(example)) for example in chosen]
        prompts = [(example, row) for example, row in rows if collector.has_room_after(row) for _ in range(group_size)]
        if not prompts:
            raise InputError(f"tasks.{stage.label.task}: no sampled prompt fits the model. Lower `max_new_tokens`.")
        rollouts = collector.collect(prompts, [temperature] * len(prompts), StepInfo())
        return rollouts, reward([rollout.episode for rollout in rollouts], StepInfo())
