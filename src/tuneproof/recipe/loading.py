"""Reads a pipeline file, and turns each mistake in it into one line."""

import tomllib
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tuneproof.errors import InputError, suggest
from tuneproof.recipe.other_models import ClassifierTable, Served, UnderTest
from tuneproof.recipe.pipeline import BASE, AnyRun, GrpoRun, OpdRun, Pipeline, Task
from tuneproof.recipe.settings import Dpo, Thresholds
from tuneproof.recipe.sweeps import variants_of
from tuneproof.recipe.task_data import SOURCE_TABLES
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.readers import read_text

RUN_TABLES: dict[str, type[BaseModel]] = {
    method: table for table in get_args(AnyRun) for method in get_args(table.model_fields["method"].annotation)
}


def pipeline_file(path: Path) -> Path:
    return path / "pipeline.toml" if path.is_dir() else path


def load_pipeline(path: Path) -> tuple[Pipeline, dict[str, dict[str | None, AnyRun]]]:
    """The pipeline, in which a swept run has its first values, and every variant of each run."""
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}. Correct that line.") from None
    runs = document.get("runs")
    tables = {name: variants_of(table) for name, table in runs.items()} if isinstance(runs, dict) else {}
    firsts = {name: next(iter(options.values())) for name, options in tables.items()}
    pipeline = _validated(path, document | {"runs": firsts} if firsts else document)
    variants: dict[str, dict[str | None, AnyRun]] = {name: {None: run} for name, run in pipeline.runs.items()}
    for name, options in tables.items():
        if None not in options:
            alone = {key: _validated(path, document | {"runs": {name: table}}) for key, table in options.items()}
            variants[name] = {key: one.runs[name] for key, one in alone.items()}
    swept = [name for name, options in variants.items() if None not in options]
    if problem := _task_problem(pipeline) or _run_problem(pipeline) or _sweep_problem(pipeline, swept):
        raise InputError(f"{path}: {problem}")
    return pipeline, variants


def _validated(path: Path, document: dict[str, Any]) -> Pipeline:
    try:
        return Pipeline.model_validate(document, strict=True)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and is the better explanation.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_explain(first)}") from None


def _explain(detail: ErrorDetails) -> str:
    table, keys = _locate(detail["loc"])
    place, given = ".".join(keys), detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            owners = [method for method, other in RUN_TABLES.items() if keys[-1] in other.model_fields]
            if owners and table in RUN_TABLES.values():
                return f"{place}: this key is for {' and '.join(owners)} runs only. Remove it."
            return f"{place}: unknown key. {suggest(keys[-1], table.model_fields)}"
        case "missing":
            return f"{place}: this key is required. Add it."
        case "union_tag_not_found":
            return f"{place}.method: this key is required. Choose from: {', '.join(RUN_TABLES)}."
        case "union_tag_invalid":
            return f"{place}.method: unknown method {given['method']!r}. {suggest(str(given['method']), RUN_TABLES)}"
        case "model_type" | "dict_type" | "model_attributes_type":
            return f"{place}: got {given!r}. Write it as a table, under [{place}]."
    if table is Served:  # What was given may be a secret.
        return f"{place}: {detail['msg'].removeprefix('Value error, ')}. Correct it; a key goes in a variable only."
    return f"{place}: got {given!r}. {detail['msg'].removeprefix('Value error, ')}."


def _locate(location: tuple[Any, ...]) -> tuple[type[BaseModel], list[str]]:
    """The table that an error lies in, and its keys without the tags that pydantic adds for unions."""
    keys = [str(key) for key in location if key not in ("<name>", "<weights>", "<server>", "<classifier>")]
    match keys:
        case ["runs", name, method, "teacher", key] if "<server>" in location:
            return Served, ["runs", name, "teacher", key]
        case ["runs", name, method, *rest] if method in RUN_TABLES:
            return RUN_TABLES[method], ["runs", name, *rest]
        case ["tasks", _, "under_test", _, *rest]:
            return (UnderTest if not rest else Served if "<server>" in location else ClassifierTable), keys
        case ["tasks", name, source, tag, *rest] if tag in SOURCE_TABLES:
            return SOURCE_TABLES[tag], ["tasks", name, source, *rest]
        case ["tasks", _, "constraint", _, *_]:
            return Constraint, keys
        case ["tasks", _, *_]:
            return Task, keys
        case ["proof", _, *_]:
            return Thresholds, keys
    return Pipeline, keys


def _task_problem(pipeline: Pipeline) -> str | None:
    if not any(task.weight for task in pipeline.tasks.values()):
        return "tasks: every `weight` is 0. Give one task some weight."
    for name, task in pipeline.tasks.items():
        if problem := task.problem():
            return f"tasks.{name}.{problem}"
        if pipeline.evaluate_on == "validation" and "validation" not in task.splits:
            return f"tasks.{name}.validation: `evaluate_on` asks for this split. Set it or `validation_size`."
    return None


def _run_problem(pipeline: Pipeline) -> str | None:
    kept = {BASE: "the untrained model"}
    kept |= {task.baseline: f"the baseline of tasks.{name}" for name, task in pipeline.tasks.items() if task.baseline}
    for name, run in pipeline.runs.items():
        if isinstance(run, GrpoRun) and run.shuffled_control:
            kept[f"{name}-shuffled"] = f"the control of runs.{name}"
    for name in sorted(kept.keys() & pipeline.runs.keys()):
        return f"runs.{name}: that name is kept for {kept[name]}. Rename the run."
    for name in pipeline.runs:
        for task in pipeline.tasks_of(name):
            if task not in pipeline.tasks:
                return f"runs.{name}.tasks: there is no task {task!r}. {suggest(task, pipeline.tasks)}"
            if problem := _keys_problem(pipeline.runs[name], pipeline.tasks[task]):
                return f"runs.{name}.{problem}"
        for key, needed in pipeline.needs(name).items():
            if needed not in pipeline.runs:
                return (
                    f"runs.{name}.{key}: there is no run {needed!r}. {suggest(needed, pipeline.runs.keys() - {name})}"
                )
            if missing := [task for task in pipeline.tasks_of(name) if task not in pipeline.tasks_of(needed)]:
                return f"runs.{name}.{key}: {needed!r} does not run on the task {missing[0]!r}. Align their `tasks`."
    try:
        TopologicalSorter({name: pipeline.needs(name).values() for name in pipeline.runs}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        key = next(key for key, needed in pipeline.needs(cycle[0]).items() if needed == cycle[1])
        return f"runs.{cycle[0]}.{key}: these runs form a cycle: {' -> '.join(cycle)}. Start one from the base model."
    return None


def _keys_problem(run: AnyRun, task: Task) -> str | None:
    teacher = getattr(run, "teacher", None)
    needing = {
        "attempts": "teacher",
        "teacher_temperature": "teacher",
        "score_teacher": "teacher",
        "gate_prompts": "gate",
    }
    if isinstance(run, Dpo):
        unused = {"rejected"} if run.samples else {"width", "temperature", "reward"}
        for key in sorted(run.model_fields_set & unused):
            return f'{key}: it does nothing with `pairs = "{run.pairs}"`. Change that, or remove this key.'
    for key in sorted(run.model_fields_set & needing.keys()):
        if not getattr(run, needing[key]):
            return f"{key}: it does nothing without `{needing[key]}`. Set that, or remove this key."
    is_served = isinstance(teacher, Served)
    if is_served and task.images:
        return "teacher: a completions server takes no images. Name a local teacher."
    if is_served and task.constraint and (not isinstance(run, OpdRun) or run.score_teacher):
        remedy = "Set `score_teacher = false`" if isinstance(run, OpdRun) else "Name a local teacher"
        return f"teacher: a server's replies cannot be held to the task's `constraint`. {remedy}."
    if isinstance(run, OpdRun) and is_served and run.temperature != 1:
        return "temperature: a server's log-probs are those at temperature 1. Set `temperature = 1.0`."
    if isinstance(run, OpdRun) and run.estimator == "full" and (is_served or task.images):
        return 'estimator: with a served teacher or with images, only sampled tokens are scored. Set it to "sampled".'
    return None


def _sweep_problem(pipeline: Pipeline, swept: list[str]) -> str | None:
    for name in swept:
        for task in pipeline.tasks_of(name):
            if "validation" not in pipeline.tasks[task].splits:
                remedy = f"Set tasks.{task}.validation, or its `validation_size`."
                return f"runs.{name}: a sweep is never chosen on the test split. {remedy}"
    return None
