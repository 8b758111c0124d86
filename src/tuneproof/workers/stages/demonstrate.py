"""The teach stage: a teacher attempts each training prompt, and what the grader accepts becomes SFT's data."""

from tuneproof.data.example import EXAMPLES, Example, Message, write_examples
from tuneproof.data.references import read_prompts
from tuneproof.stages.scores import COVERAGE, REPRODUCTIONS, Coverage
from tuneproof.stages.stage import TeachStage
from tuneproof.storage import Frozen
from tuneproof.tasks.contract import StepInfo
from tuneproof.tasks.graders.built_in import is_partial
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts import grading
from tuneproof.workers.rollouts.batches import SavedBatches, is_on_vllm, prompts_per_batch
from tuneproof.workers.rollouts.collector import Collector
from tuneproof.workers.rollouts.engine import collector_for, engine_for
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.training.checkpoints import step_seed

BATCH = 32
"""Our own sampler attempts this many prompts at a time."""


class FinishedBatch(Frozen):
    kept: dict[int, list[Message]]
    """The accepted turns, by the index of their example."""
    attempts: int


def run(stage: TeachStage, progress: Reporter) -> Outputs:
    examples = read_prompts(stage.inputs["data"], stage.recipe.prompting.pools_references)
    engine = engine_for(stage)
    saved = SavedBatches(stage, engine.reload.adapter if engine.reload else None, len(examples), progress)
    with environment_for(stage) as environment, grading.open_grader(stage) as grade:
        collector = collector_for(stage, engine, environment)

        def attempt(batch: range) -> FinishedBatch:
            progress.advance("prompt", batch.start, len(examples))
            return _attempt(stage, collector, {index: examples[index] for index in batch}, grade)

        size = prompts_per_batch(stage, 1) if is_on_vllm(stage) else BATCH
        batches = saved.results("batches", FinishedBatch, size, attempt)
    kept = {index: turns for batch in batches for index, turns in batch.kept.items()}
    write_examples(stage.folder, (_with_demonstration(examples[index], kept[index]) for index in sorted(kept)))
    coverage = Coverage(prompts=len(examples), solved=len(kept), attempts=sum(batch.attempts for batch in batches))
    coverage.write(stage.folder / COVERAGE)
    progress.say(str(coverage))
    return Outputs([EXAMPLES, COVERAGE, REPRODUCTIONS], earlier_seconds=saved.earlier_seconds)


def _attempt(
    stage: TeachStage, collector: Collector, examples: dict[int, Example], grade: grading.Grade
) -> FinishedBatch:
    rows = {index: collector.prompt(example) for index, example in examples.items()}
    kept: dict[int, list[Message]] = {}
    best: dict[int, float] = {}
    attempts = 0
    # Free text hardly ever gets full marks, so there the best attempt that earns anything is kept.
    takes_partial = is_partial(stage.recipe.grader.name) and not stage.recipe.grader.content
    for attempt in range(stage.recipe.attempts):
        unsolved = [index for index, row in rows.items() if best.get(index) != 1 and not collector.lack_of_room(row)]
        if not unsolved:
            break
        prompts = [(examples[index], rows[index]) for index in unsolved]
        step_info = StepInfo(step_seed(min(rows), attempt), attempt, stage.recipe.attempts)
        rollouts = collector.collect(prompts, [stage.recipe.temperature] * len(prompts), step_info)
        episodes = [rollout.episode for rollout in rollouts]
        for index, episode, score in zip(unsolved, episodes, grade([episodes])[0], strict=True):
            value = (score.value or 0.0) if takes_partial else float(grading.is_right(stage.recipe.grader, score))
            # A reply that was cut off would teach the student to stop there.
            if value > best.get(index, 0) and episode.ending == "finished":
                kept[index], best[index] = episode.turns, value
        attempts += len(unsolved)
    return FinishedBatch(kept=kept, attempts=attempts)


def _with_demonstration(example: Example, turns: list[Message]) -> Example:
    return example.replace(target=turns[-1].content, demonstration=tuple(turns))
