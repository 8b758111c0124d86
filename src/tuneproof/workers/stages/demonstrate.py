"""The teach stage: a teacher attempts each training prompt, and what the grader accepts becomes SFT's data."""

import time
from collections.abc import Sequence
from pathlib import Path

from tuneproof.data.example import EXAMPLES, Example, Message, read_examples, write_examples
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TeachRecipe
from tuneproof.stages.scores import COVERAGE, Coverage
from tuneproof.storage import Frozen, flush_to_disk
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts import grading
from tuneproof.workers.rollouts.collector import RolloutCollector
from tuneproof.workers.rollouts.engine import collector_for, engine_for
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.training.checkpoints import CHECKPOINTS, step_seed

BATCH = 32


class Batch(Frozen):
    """One line of the stage's journal."""

    kept: dict[int, list[Message]]
    """By example, the accepted turns."""
    attempts: int
    seconds: float


def run(job: Job[TeachRecipe], progress: Reporter) -> Outputs:
    examples, journal = (
        read_examples(job.inputs["data"]),
        job.folder / CHECKPOINTS / "batches.jsonl",
    )
    if batches := _finished(journal):
        progress.say(f"resuming after {min(len(batches) * BATCH, len(examples))} prompts")
    engine, earlier = engine_for(job), sum(batch.seconds for batch in batches)
    with environment_for(job) as world:
        collector = collector_for(job, engine, world)
        for start in range(len(batches) * BATCH, len(examples), BATCH):
            progress.advance("prompt", start, len(examples))
            batches.append(_attempt(job, collector, dict(enumerate(examples[start : start + BATCH], start))))
            with journal.open("ab") as file:
                file.write(batches[-1].model_dump_json().encode() + b"\n")
            flush_to_disk([journal])
    kept = {index: turns for batch in batches for index, turns in batch.kept.items()}
    write_examples(job.folder, (_shown(examples[index], kept[index]) for index in sorted(kept)))
    coverage = Coverage(prompts=len(examples), solved=len(kept), attempts=sum(batch.attempts for batch in batches))
    coverage.write(job.folder / COVERAGE)
    progress.say(str(coverage))
    return Outputs([EXAMPLES, COVERAGE], earlier_seconds=earlier)


def _finished(journal: Path) -> list[Batch]:
    """A last line that was cut short is removed."""
    journal.parent.mkdir(parents=True, exist_ok=True)
    with journal.open("a+b") as file:
        file.seek(0)
        whole = file.read().rpartition(b"\n")
        file.truncate(len(whole[0] + whole[1]))
    return list(map(Batch.model_validate_json, whole[0].splitlines()))


def _attempt(job: Job[TeachRecipe], collector: RolloutCollector, examples: dict[int, Example]) -> Batch:
    recipe, kept, attempts = job.recipe, dict[int, list[Message]](), 0
    started = time.monotonic()
    rows = {index: collector.prompt_builder.prompt(example) for index, example in examples.items()}
    waiting = [
        index for index, row in rows.items() if len(row.ids) + recipe.max_new_tokens <= collector.sampler.context
    ]
    for attempt in range(recipe.attempts):
        if not (waiting := [index for index in waiting if index not in kept]):
            break
        prompts, step_info = (
            [(examples[index], rows[index]) for index in waiting],
            StepInfo(step_seed(min(rows), attempt)),
        )
        episodes = [one.episode for one in collector.collect(prompts, [recipe.temperature] * len(prompts), step_info)]
        kept |= {index: one.turns for index, one in zip(waiting, _accepted(job, episodes), strict=True) if one}
        attempts += len(waiting)
    return Batch(kept=kept, attempts=attempts, seconds=time.monotonic() - started)


def _accepted(job: Job[TeachRecipe], episodes: Sequence[Episode]) -> list[Episode | None]:
    """A reply that was cut off would teach the student to stop there."""
    pairs = zip(episodes, grading.grade(job, [episodes])[0], strict=True)
    return [episode if score.value == 1 and episode.ending == "finished" else None for episode, score in pairs]


def _shown(example: Example, turns: list[Message]) -> Example:
    return example.model_copy(update={"target": turns[-1].content, "demonstration": tuple(turns)})
