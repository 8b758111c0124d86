"""The teach stage of a run with `teacher = "self"`: the policy attempts some prompts, and its best replies are kept.

A reward has no full marks to go by, so an attempt must be the best at its prompt, and no worse than the stage's mean.
"""

import math
from statistics import fmean

from tuneproof.data.example import EXAMPLES, Message, write_examples
from tuneproof.errors import InputError
from tuneproof.proof.evidence import is_flat
from tuneproof.stages.scores import COVERAGE, REPRODUCTIONS, Coverage
from tuneproof.stages.stage import TeachStage
from tuneproof.storage import Frozen
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.batches import SavedBatches, prompts_per_batch
from tuneproof.workers.rollouts.engine import collector_for, engine_for
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.rollouts.rewards import open_reward
from tuneproof.workers.rollouts.sources import drawn, training_prompts
from tuneproof.workers.stages.demonstrate import is_whole, with_demonstration
from tuneproof.workers.training.checkpoints import step_seed


class RewardedBatch(Frozen):
    rewards: list[float]
    best: dict[int, tuple[float, list[Message]]]
    """The reward and the turns of each prompt's best whole attempt, by the index of its example."""


def run(stage: TeachStage, progress: Reporter) -> Outputs:
    recipe, (examples, _) = stage.recipe, training_prompts(stage)
    assert recipe.draw
    indices, seed = drawn(recipe.draw, len(examples)), step_seed(recipe.draw.seed, recipe.draw.skipped)
    engine = engine_for(stage)
    saved = SavedBatches(stage, engine.reload.adapter if engine.reload else None, len(indices), progress)
    with environment_for(stage) as environment, open_reward(stage) as reward:
        collector = collector_for(stage, engine, environment)

        def attempt(batch: range) -> RewardedBatch:
            progress.advance("prompt", batch.start, len(indices))
            rows = {indices[place]: collector.prompt_builder.prompt(examples[indices[place]]) for place in batch}
            asked = [index for index in rows if collector.has_room_after(rows[index]) for _ in range(recipe.attempts)]
            if not asked:
                return RewardedBatch(rewards=[], best={})
            prompts, step_info = (
                [(examples[index], rows[index]) for index in asked],
                StepInfo(step_seed(seed, batch.start)),
            )
            episodes = [
                each.episode for each in collector.collect(prompts, [recipe.temperature] * len(asked), step_info)
            ]
            return _best_attempts(stage, asked, episodes, reward(episodes, step_info).values)

        batches = saved.results("batches", RewardedBatch, prompts_per_batch(stage, recipe.attempts), attempt)
    rewards = [value for batch in batches for value in batch.rewards]
    if not rewards:
        raise InputError(f"tasks.{stage.label.task}: no sampled prompt fits the model. Lower `max_new_tokens`.")
    # Where all rewards are equal, no reply is better than another, and only full marks show that they are good.
    least = 1.0 if is_flat(rewards) else fmean(rewards)
    kept = {index: turns for batch in batches for index, (value, turns) in batch.best.items() if value >= least}
    write_examples(stage.folder, (with_demonstration(examples[index], kept[index]) for index in sorted(kept)))
    coverage = Coverage(prompts=len(indices), solved=len(kept), attempts=len(rewards), mean_reward=fmean(rewards))
    coverage.write(stage.folder / COVERAGE)
    progress.say(f"{coverage}{'' if kept else ', so the run is skipped'}")
    return Outputs(
        [EXAMPLES, COVERAGE, REPRODUCTIONS], chosen=0 if kept else None, earlier_seconds=saved.earlier_seconds
    )


def _best_attempts(stage: TeachStage, asked: list[int], episodes: list[Episode], rewards: list[float]) -> RewardedBatch:
    best: dict[int, tuple[float, list[Message]]] = {}
    for index, episode, value in zip(asked, episodes, rewards, strict=True):
        if not math.isfinite(value):
            raise InputError(
                f"tasks.{stage.label.task}: the reward was None, NaN or infinite for the completion "
                f"{episode.reply[:60]!r} of the example at {episode.example.place}. Mend it."
            )
        if is_whole(episode) and (index not in best or value > best[index][0]):
            best[index] = value, episode.turns
    return RewardedBatch(rewards=rewards, best=best)
