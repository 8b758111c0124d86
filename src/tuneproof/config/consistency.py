"""Finds the tables of a pipeline file that contradict each other, for loading.py."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import product

from tuneproof.config.competitors import PromptRun
from tuneproof.config.pipeline import BASE, AnyRun, Pipeline, Task
from tuneproof.config.tuned_keys import tunes_steps
from tuneproof.errors import suggest
from tuneproof.methods.spec import Run
from tuneproof.runtime.backends import BACKENDS
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.graders.built_in import LIKELIHOOD
from tuneproof.tasks.other_models import is_chat_model, is_completions_server

Variants = Mapping[str, Mapping[str | None, AnyRun]]
"""For each run, this holds a table for each combination of its swept values, or its one table under None.

Beside that one are its cases, which cases.py picks from."""


def problems(pipeline: Pipeline, variants: Variants) -> Iterator[str]:
    """Yield "key: what is wrong. The remedy." Take only the first: a check assumes that those before it passed."""
    yield from _backend_problems(pipeline)
    yield from _task_problems(pipeline)
    yield from _run_problems(pipeline)
    yield from _seed_problems(pipeline, variants)
    yield from _budget_problems(pipeline)
    for name, tables in variants.items():
        if not pipeline.budget and all(_has_idle_shots_by(table) for table in tables.values()):
            yield f"runs.{name}.shots_by: it does nothing without `shots`. Set that, or remove this key."
        teachers = variants.get(pipeline.needs(name).get("teacher", ""), {}).values()
        for task in pipeline.tasks_of(name):
            if None not in tables and "validation" not in pipeline.tasks[task].splits:
                yield f"runs.{name}: a sweep is never chosen on the test split. {_set_validation(task)}"
            for table in tables.values():
                if isinstance(table, Run) and (problem := _training_problem(table, task, pipeline)):
                    yield f"runs.{name}.{problem}"
                if isinstance(table, PromptRun) and (problem := _prompt_problem(table, task, pipeline.tasks[task])):
                    yield f"runs.{name}.{problem}"
            for table, teacher in product(tables.values(), teachers):
                if problem := _prompted_teacher_problem(table, teacher, pipeline.tasks[task]):
                    yield f"runs.{name}.{problem}"


def _has_idle_shots_by(run: AnyRun) -> bool:
    return isinstance(run, PromptRun) and "shots_by" in run.model_fields_set and not run.shots


def _prompted_teacher_problem(run: AnyRun, teacher: AnyRun, task: Task) -> str | None:
    if not (isinstance(run, Run) and isinstance(teacher, PromptRun)):
        return None
    of_its_model = run.taught_by(teacher.model or BASE).problem(bool(task.images), bool(task.constraint))
    return of_its_model or run.prompted_teacher_problem(bool(teacher.prefill))


def _seed_problems(pipeline: Pipeline, variants: Variants) -> Iterator[str]:
    common: set[int] | None = None
    for name, tables in variants.items():
        for seeds in (set(pipeline.seeds_of(table)) for table in tables.values() if isinstance(table, Run | PromptRun)):
            if not (common := seeds if common is None else common & seeds):
                yield f"runs.{name}.seeds: runs are compared on the seeds that they share. Give them all one."
        for key, needed in pipeline.needs(name).items():
            usual = variants[needed].get(None, pipeline.runs[needed])
            for case in tables.keys() | (variants[needed].keys() if None in variants[needed] else set()):
                ours, theirs = tables.get(case, pipeline.runs[name]), variants[needed].get(case, usual)
                is_seedless = isinstance(theirs, PromptRun) and (not theirs.shots or theirs.shots_by != "seed")
                missing = [seed for seed in pipeline.seeds_of(ours) if seed not in pipeline.seeds_of(theirs)]
                if missing and (pipeline.budget or not is_seedless):
                    yield f"runs.{name}.{key}: {needed!r} has no seed {missing[0]}. Add it to the `seeds` of that run."


def _budget_problems(pipeline: Pipeline) -> Iterator[str]:
    for name, run in pipeline.runs.items() if pipeline.budget else ():
        for task in pipeline.tasks_of(name) if isinstance(run, Run | PromptRun) else ():
            if "validation" not in pipeline.tasks[task].splits:
                yield f"budget: a race is never decided on the test split. {_set_validation(task)}"
        if isinstance(run, Run) and run.evaluate_every and tunes_steps(run):
            yield f"runs.{name}.evaluate_every: the race has yet to choose the steps. Set `steps`, or remove this key."


def _set_validation(task: str) -> str:
    return f"Set tasks.{task}.validation, or its `validation_size`."


def _training_problem(run: Run, name: str, pipeline: Pipeline) -> str | None:
    task = pipeline.tasks[name]
    if not task.trains:
        return f"tasks: tasks.{name} has no `train`, so nothing trains on it. Set that, or list it in `also_test`."
    if run.limit and not (run.train or task.train):
        return f"limit: it takes rows of `train`, which tasks.{name} does not have. Remove it."
    if run.train and task.library == "verifiers":
        return f"train: the environment of tasks.{name} brings its own rows. Remove it."
    if run.epochs and "steps" in run.model_fields_set:
        return "epochs: it stands in for `steps`, which is set too. Remove one of them."
    if task.images and len(run.train or ()) > 1:
        return "train: sources with images cannot be mixed. Join them into one."
    if run.evaluate_every or run.keep == "best":
        key = "evaluate_every" if run.evaluate_every else "keep"
        if "validation" not in task.splits:
            return f"{key}: it never looks at the test split. {_set_validation(name)}"
        if pipeline.ray_address and BACKENDS[run.backend].runs_on_ray:
            return f"{key}: it scores on this machine, and `ray_address` trains on others. Remove one of them."
        if task.under_test and not run.samples:
            return f"{key}: only a run that samples has the task's target at hand. Remove this key."
    if is_chat_model(run.named_teacher) and run.demonstration_settings():
        if why := _chat_problem(name, task, task.constraint, is_scored=False):
            return f"teacher: {why}."
        if why := _chat_problem(name, task, task.constraint, run.scores_its_teacher):
            return f"teacher: {why}, or set `score_teacher = false`."
    return run.problem(bool(task.images), bool(task.constraint))


def _chat_problem(name: str, task: Task, constraint: Constraint | None, is_scored: bool) -> str | None:
    """Return why a chat model cannot do the task, and what would work."""
    if constraint and constraint.regex is not None:
        return "a chat model cannot be held to a `regex`. Write the `constraint` as a `choice` or `json_schema`"
    if is_scored and task.grader == LIKELIHOOD:
        return f'a chat model gives no log-probs of the options of tasks.{name}. Set `grader = "choice"` there'
    if is_scored and task.tree_width > 1:
        return f"a chat model's episodes do not branch. Remove tasks.{name}.tree_width"
    return None


def _prompt_problem(run: PromptRun, name: str, task: Task) -> str | None:
    has_constraint = run.constraint or task.constraint
    if run.shots and not task.train:
        return f"shots: they come from `train`, which tasks.{name} does not have. Set that, or remove this key."
    if run.prefill and task.is_interactive:
        return f"prefill: it starts one reply, and tasks.{name} has several turns. Remove it."
    if run.constraint and task.tools:
        return "constraint: it holds for every turn, so no tool could be called. Remove it."
    if has_constraint and (run.stop or task.stop):
        return "stop: it could cut a reply before it meets the `constraint`. Remove one of them."
    if is_completions_server(run.model) and (has_constraint or task.images):
        return "model: a completions server takes no images and no `constraint`. Name a local or a chat model."
    if is_chat_model(run.model) and run.prefill:
        return "prefill: a chat model starts its own reply. Ask for that start in `template`."
    if is_chat_model(run.model) and (why := _chat_problem(name, task, has_constraint, is_scored=True)):
        return f"model: {why}."
    if task.grader == LIKELIHOOD and (unused := run.model_fields_set & {"constraint", "stop", "max_new_tokens"}):
        return f"{min(unused)}: with the 'likelihood' grader, the model writes no reply. Remove it."
    return None


def _backend_problems(pipeline: Pipeline) -> Iterator[str]:
    named = {f"runs.{name}.backend": run.backend for name, run in pipeline.trainings.items()}
    named |= {f"container_images.{backend}": backend for backend in pipeline.container_images}
    for key, backend in named.items():
        if backend not in BACKENDS:
            yield f"{key}: unknown backend {backend!r}. {suggest(backend, BACKENDS)}"


def _task_problems(pipeline: Pipeline) -> Iterator[str]:
    for name, task in pipeline.tasks.items():
        if problem := task.problem():
            yield f"tasks.{name}.{problem}"
        if task.under_test and is_chat_model(task.under_test.model):
            yield f"tasks.{name}.under_test.model: a target is sent token ids. Remove `api`, and name its `tokenizer`."
        if pipeline.evaluate_on == "validation" and "validation" not in task.splits:
            yield f"tasks.{name}.validation: `evaluate_on` asks for this split. Set it or `validation_size`."
        others = pipeline.tasks.keys() - {name}
        for other in [other for other in task.also_test or () if other not in others]:
            yield f"tasks.{name}.also_test: there is no other task {other!r}. {suggest(other, others)}"
    tasks = pipeline.tasks.values()
    if any(task.trains for task in tasks) and not any(task.weight for task in tasks):
        yield "tasks: every `weight` is 0. Give one task some weight."


def _run_problems(pipeline: Pipeline) -> Iterator[str]:
    kept = {BASE: "the untrained model"}
    kept |= {level: f"the baseline of tasks.{name}" for name, task in pipeline.tasks.items() for level in task.baseline}
    for name, run in pipeline.trainings.items():
        if run.control():
            kept[f"{name}-shuffled"] = f"the control of runs.{name}"
    for name in sorted(kept.keys() & pipeline.runs.keys()):
        yield f"runs.{name}: that name is kept for {kept[name]}. Rename the run."
    for name in pipeline.runs:
        for task in pipeline.tasks_of(name):
            if task not in pipeline.tasks:
                yield f"runs.{name}.tasks: there is no task {task!r}. {suggest(task, pipeline.tasks)}"
        for key, needed in pipeline.needs(name).items():
            if needed not in pipeline.runs:
                yield (
                    f"runs.{name}.{key}: there is no run {needed!r}. {suggest(needed, pipeline.runs.keys() - {name})}"
                )
            is_prompted_teacher = key == "teacher" and isinstance(pipeline.runs[needed], PromptRun)
            if needed not in pipeline.trainings and not is_prompted_teacher:
                yield f"runs.{name}.{key}: {needed!r} trains nothing here. Name a run that does."
            if missing := [task for task in pipeline.tasks_of(name) if task not in pipeline.tasks_of(needed)]:
                yield f"runs.{name}.{key}: {needed!r} does not run on the task {missing[0]!r}. Align their `tasks`."
    try:
        TopologicalSorter({name: pipeline.needs(name).values() for name in pipeline.runs}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        key = next(key for key, needed in pipeline.needs(cycle[0]).items() if needed == cycle[1])
        yield f"runs.{cycle[0]}.{key}: these runs form a cycle: {' -> '.join(cycle)}. Start one from the base model."
