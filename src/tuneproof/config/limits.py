"""The limits on what several settings make together, for loading.py. Those of single settings are in settings.py."""

from collections.abc import Iterator, Mapping
from typing import Any

from tuneproof.config.pipeline import Pipeline
from tuneproof.methods.spec import Run
from tuneproof.settings import MOST_SAMPLES

MOST_CANDIDATES = 1000
MOST_SCORES = 10_000
MOST_SAMPLES_IN_A_STEP = 2**20
MOST_SAMPLES_IN_A_RUN = 10**8


def size_problem(pipeline: Pipeline, variants: Mapping[str, Mapping[Any, Any]]) -> str | None:
    """Return the problem if the pipeline expands into too much. Only the number of each run's `variants` counts."""
    trainings = sum(
        _scores_of(len(variants[name]), len(pipeline.seeds_of(run))) * len(pipeline.tasks_of(name))
        for name, run in pipeline.runs.items()
    )
    if (scores := len(pipeline.model) * (len(pipeline.tasks) + trainings)) > MOST_SCORES:
        return (
            f"its models, tasks, runs, swept values and seeds multiply to {scores:,} scores, and the limit is "
            f"{MOST_SCORES:,}. List fewer, or split the file."
        )
    return None


def _scores_of(candidates: int, seeds: int) -> int:
    """A sweep with several seeds is tuned on one more, and only its winner gets them all."""
    return candidates + seeds if min(candidates, seeds) > 1 else candidates * seeds


def sample_problems(pipeline: Pipeline, variants: Mapping[str, Mapping[Any, Any]]) -> Iterator[str]:
    """Yield a problem for each tree, step and training that would take too many samples."""
    for name, task in pipeline.tasks.items():
        if _leaves(task.tree_width, task.turns) > MOST_SAMPLES:
            tree = f"a tree of width {task.tree_width} and {task.turns} turns"
            yield f"tasks.{name}.tree_width: {tree} has over {MOST_SAMPLES:,} leaves. Lower it, or `max_turns`."
    for name, runs in variants.items():
        # Only a task with a target branches after its first turn.
        tasks = [pipeline.tasks[task] for task in pipeline.tasks_of(name)]
        depth = max(task.turns if task.under_test else 1 for task in tasks)
        for run in [run for run in runs.values() if isinstance(run, Run)]:
            if (leaves := _leaves(run.siblings_per_turn, depth)) > MOST_SAMPLES:
                tree = f"a tree of width {run.siblings_per_turn} and {depth} turns"
                yield f"runs.{name}.width: {tree} has over {MOST_SAMPLES:,} leaves. Lower it, or `max_turns`."
            elif (in_a_step := run.batch_size * run.rows_per_prompt * leaves) > MOST_SAMPLES_IN_A_STEP:
                why = f"a step would take {in_a_step:,} samples, and the limit is {MOST_SAMPLES_IN_A_STEP:,}"
                yield f"runs.{name}.batch_size: {why}. Lower it, or the samples for each prompt."
            elif (in_all := run.steps * run.most_draws * in_a_step) > MOST_SAMPLES_IN_A_RUN:
                why = f"the run would take {in_all:,} samples, and the limit is {MOST_SAMPLES_IN_A_RUN:,}"
                yield f"runs.{name}.steps: {why}. Lower it, or `batch_size`."


def _leaves(width: int, turns: int) -> int:
    """Count a tree's leaves, but only as far as it takes any width over 1 to pass the limit."""
    return width ** min(turns, MOST_SAMPLES.bit_length())
