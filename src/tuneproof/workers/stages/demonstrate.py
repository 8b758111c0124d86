"""The teach stage: a teacher attempts each training prompt, and what the grader accepts becomes SFT's data."""

import time
from pathlib import Path

from tuneproof.data.example import EXAMPLES, Example, Message, read_examples, write_examples
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TeachRecipe
from tuneproof.stages.scores import COVERAGE, Coverage
from tuneproof.storage import Frozen, flush_to_disk
from tuneproof.tasks.contract import StepInfo
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts import grading
from tuneproof.workers.rollouts.collector import RolloutCollector
from tuneproof.workers.rollouts.engine import collector_for, engine_for
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.training.checkpoints import CHECKPOINTS, step_seed

BATCH = 32


class FinishedBatch(Frozen):
    """This is one line of the checkpoint file, from which a stage that was stopped goes on."""

    kept: dict[int, list[Message]]
    """This holds the accepted turns, by the index of their example."""
    attempts: int
    seconds: float


def run(job: Job[TeachRecipe], progress: Reporter) -> Outputs:
    examples = read_examples(job.inputs["data"])
    checkpoint = job.folder / CHECKPOINTS / "batches.jsonl"
    if batches := _read_checkpoint(checkpoint):
        progress.say(f"resuming after {min(len(batches) * BATCH, len(examples))} prompts")
    earlier_seconds = sum(batch.seconds for batch in batches)
    engine = engine_for(job)
    with environment_for(job) as environment:
        collector = collector_for(job, engine, environment)
        for start in range(len(batches) * BATCH, len(examples), BATCH):
            progress.advance("prompt", start, len(examples))
            batches.append(_attempt(job, collector, dict(enumerate(examples[start : start + BATCH], start))))
            with checkpoint.open("ab") as file:
                file.write(batches[-1].model_dump_json().encode() + b"\n")
            flush_to_disk([checkpoint])
    kept = {index: turns for batch in batches for index, turns in batch.kept.items()}
    write_examples(job.folder, (_with_demonstration(examples[index], kept[index]) for index in sorted(kept)))
    coverage = Coverage(prompts=len(examples), solved=len(kept), attempts=sum(batch.attempts for batch in batches))
    coverage.write(job.folder / COVERAGE)
    progress.say(str(coverage))
    return Outputs([EXAMPLES, COVERAGE], earlier_seconds=earlier_seconds)


def _read_checkpoint(checkpoint: Path) -> list[FinishedBatch]:
    """Return the finished batches, and remove from the file a last line that was cut short."""
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    with checkpoint.open("a+b") as file:
        file.seek(0)
        whole_lines, newline, _ = file.read().rpartition(b"\n")
        file.truncate(len(whole_lines + newline))
    return list(map(FinishedBatch.model_validate_json, whole_lines.splitlines()))


def _attempt(job: Job[TeachRecipe], collector: RolloutCollector, examples: dict[int, Example]) -> FinishedBatch:
    started = time.monotonic()
    rows = {index: collector.prompt_builder.prompt(example) for index, example in examples.items()}
    kept: dict[int, list[Message]] = {}
    attempts = 0
    for attempt in range(job.recipe.attempts):
        unsolved = [index for index, row in rows.items() if index not in kept and collector.has_room_after(row)]
        if not unsolved:
            break
        prompts = [(examples[index], rows[index]) for index in unsolved]
        step_info = StepInfo(step_seed(min(rows), attempt))
        rollouts = collector.collect(prompts, [job.recipe.temperature] * len(prompts), step_info)
        episodes = [rollout.episode for rollout in rollouts]
        for index, episode, score in zip(unsolved, episodes, grading.grade(job, [episodes])[0], strict=True):
            # A reply that was cut off would teach the student to stop there.
            if score.value == 1 and episode.ending == "finished":
                kept[index] = episode.turns
        attempts += len(unsolved)
    return FinishedBatch(kept=kept, attempts=attempts, seconds=time.monotonic() - started)


def _with_demonstration(example: Example, turns: list[Message]) -> Example:
    return example.model_copy(update={"target": turns[-1].content, "demonstration": tuple(turns)})
