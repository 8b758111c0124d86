"""The teach stage: a teacher attempts each training prompt, and what the grader accepts becomes SFT's data."""

from typing import Any

from tuneproof.data.example import EXAMPLES, Example, Message, write_examples
from tuneproof.stages.scores import COVERAGE, REPRODUCTIONS, Coverage
from tuneproof.stages.stage import TeachStage
from tuneproof.storage import Frozen
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.graders.built_in import is_partial
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts import grading
from tuneproof.workers.rollouts.answering import any_collector_for, any_engine_for
from tuneproof.workers.rollouts.batches import SavedBatches, is_on_vllm, prompts_per_batch
from tuneproof.workers.rollouts.collector import Collector
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.rollouts.prompted import prompter_for
from tuneproof.workers.rollouts.sources import drawn, training_prompts
from tuneproof.workers.training.checkpoints import step_seed

BATCH = 32
"""Our own sampler attempts this many prompts at a time."""
Prompts = dict[int, tuple[Example, Any]]
"""In the collector's own form, by the index of their example."""


class FinishedBatch(Frozen):
    kept: dict[int, list[Message]]
    """The accepted turns, by the index of their example."""
    attempts: int
    """Those that were graded."""


def run(stage: TeachStage, progress: Reporter) -> Outputs:
    recipe, (examples, labelled) = stage.recipe, training_prompts(stage)
    indices, prompter = drawn(recipe.draw, len(examples)), prompter_for(stage)
    checkable = range(labelled if recipe.keeps_unverified else len(examples))
    engine = any_engine_for(stage)
    saved = SavedBatches(stage, engine.reload.adapter if engine.reload else None, len(indices), progress)
    with environment_for(stage) as environment, grading.open_grader(stage) as grade:
        collector = any_collector_for(stage, engine, environment)

        def attempt(batch: range) -> FinishedBatch:
            progress.advance("prompt", batch.start, len(indices))
            prompts: Prompts = {}
            for index in indices[batch.start : batch.stop]:
                example = examples[index]
                prompt = collector.prompt(example, prompter.messages(example), prompter.prefill(example))
                if not collector.lack_of_room(prompt):
                    prompts[index] = example, prompt
            checked = {index: prompt for index, prompt in prompts.items() if index in checkable}
            others = {index: prompt for index, prompt in prompts.items() if index not in checkable}
            finished = _attempt(stage, collector, checked, grade, batch.start)
            return finished.replace(kept=finished.kept | _likeliest_replies(collector, others, batch.start))

        size = prompts_per_batch(stage, 1) if is_on_vllm(stage) else BATCH
        batches = saved.results("batches", FinishedBatch, size, attempt)
    kept = {index: turns for batch in batches for index, turns in batch.kept.items()}
    if recipe.prompt and recipe.prompt.prefill:  # The student has no prefill for a space to follow.
        kept = {index: [reply.replace(content=reply.content.lstrip(" "))] for index, (reply,) in kept.items()}
    write_examples(stage.folder, (with_demonstration(examples[index], kept[index]) for index in sorted(kept)))
    solved = sum(index in checkable for index in kept)
    coverage = Coverage(
        prompts=sum(index in checkable for index in indices),
        solved=solved,
        attempts=sum(batch.attempts for batch in batches),
        unverified=len(kept) - solved,
    )
    coverage.write(stage.folder / COVERAGE)
    progress.say(str(coverage))
    return Outputs([EXAMPLES, COVERAGE, REPRODUCTIONS], earlier_seconds=saved.earlier_seconds)


def _attempt(
    stage: TeachStage, collector: Collector, prompts: Prompts, grade: grading.Grade, seed: int
) -> FinishedBatch:
    kept: dict[int, list[Message]] = {}
    best: dict[int, float] = {}
    attempts, grader = 0, stage.recipe.grader
    assert grader
    # Free text hardly ever gets full marks, so there the best attempt that earns anything is kept.
    takes_partial = is_partial(grader.name) and not grader.content
    for attempt in range(stage.recipe.attempts):
        unsolved = [index for index in prompts if best.get(index) != 1]
        if not unsolved:
            break
        temperatures = [stage.recipe.temperature] * len(unsolved)
        step_info = StepInfo(step_seed(seed, attempt), attempt, stage.recipe.attempts)
        rollouts = collector.collect([prompts[index] for index in unsolved], temperatures, step_info)
        episodes = [rollout.episode for rollout in rollouts]
        for index, episode, score in zip(unsolved, episodes, grade([episodes])[0], strict=True):
            value = (score.value or 0.0) if takes_partial else float(grading.is_right(grader, score))
            # A reply that was cut off would teach the student to stop there.
            if value > best.get(index, 0) and episode.ending == "finished":
                kept[index], best[index] = episode.turns, value
        attempts += len(unsolved)
    return FinishedBatch(kept=kept, attempts=attempts)


def _likeliest_replies(collector: Collector, prompts: Prompts, seed: int) -> dict[int, list[Message]]:
    """Return the greedy replies. Where nothing can reject a bad sample, sampling would only add errors."""
    rollouts = collector.collect(list(prompts.values()), [0.0] * len(prompts), StepInfo(seed)) if prompts else []
    return {index: each.episode.turns for index, each in zip(prompts, rollouts, strict=True) if is_whole(each.episode)}


def is_whole(episode: Episode) -> bool:
    """Tell whether the episode can be taught: it was not cut off, and it ends in a reply that says something."""
    return episode.ending == "finished" and bool(episode.final.strip())


def with_demonstration(example: Example, turns: list[Message]) -> Example:
    return example.replace(target=turns[-1].content, demonstration=tuple(turns))
