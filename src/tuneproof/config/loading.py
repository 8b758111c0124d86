"""Reads a pipeline file, spells out its sweeps, and turns each mistake in it into one line. Planning starts here."""

import json
import tomllib
from graphlib import CycleError, TopologicalSorter
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tuneproof.config.pipeline import BASE, Pipeline, Task
from tuneproof.config.task_data import SOURCE_TABLES
from tuneproof.data.formats.text import read_text
from tuneproof.errors import InputError, suggest
from tuneproof.methods.registry import METHODS
from tuneproof.methods.spec import Run
from tuneproof.proof.thresholds import Thresholds
from tuneproof.runtime.backends import BACKENDS
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.other_models import ClassifierTable, Served, UnderTest

SETTINGS = {key for method in METHODS.values() for key in method.settings.model_fields}
SWEEPABLE = (SETTINGS | {"lora_rank", "lora_alpha", "reward"}) - {"method", "shuffle_rewards"}


def variants_of(table: Any) -> dict[str | None, Any]:
    """Return a table for each combination of listed values, by a name that spells it out, or with no list by None."""
    items = table.items() if isinstance(table, dict) else ()
    swept = {key: values for key, values in items if key in SWEEPABLE and isinstance(values, list) and values}
    combinations = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    if len(combinations) == 1:
        return {None: table | combinations[0] if swept else table}
    return {
        ", ".join(f"{key} = {json.dumps(value, default=str)}" for key, value in values.items()): table | values
        for values in combinations
    }


RUN_TABLES = {name: method.run_table for name, method in METHODS.items()}


def pipeline_file(path: Path) -> Path:
    return path / "pipeline.toml" if path.is_dir() else path


def load_pipeline(path: Path) -> tuple[Pipeline, dict[str, dict[str | None, Run]]]:
    """Return the pipeline, in which a swept run has its first values, and every variant of each run."""
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}. Correct that line.") from None
    runs = document.get("runs")
    tables = {name: variants_of(table) for name, table in runs.items()} if isinstance(runs, dict) else {}
    firsts = {name: next(iter(options.values())) for name, options in tables.items()}
    pipeline = _validated(path, document | {"runs": firsts} if firsts else document)
    variants: dict[str, dict[str | None, Run]] = {name: {None: run} for name, run in pipeline.runs.items()}
    for name, options in tables.items():
        if None not in options:
            alone = {key: _validated(path, document | {"runs": {name: table}}) for key, table in options.items()}
            variants[name] = {key: variant.runs[name] for key, variant in alone.items()}
    swept = [name for name, options in variants.items() if None not in options]
    if (
        problem := _backend_problem(pipeline)
        or _task_problem(pipeline)
        or _run_problem(pipeline)
        or _sweep_problem(pipeline, swept)
    ):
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
    """Return the table that an error lies in, and its keys without the tags that pydantic adds for unions."""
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


def _backend_problem(pipeline: Pipeline) -> str | None:
    named = {f"runs.{name}.backend": run.backend for name, run in pipeline.runs.items()}
    named |= {f"container_images.{backend}": backend for backend in pipeline.container_images}
    for key, backend in named.items():
        if backend not in BACKENDS:
            return f"{key}: unknown backend {backend!r}. {suggest(backend, BACKENDS)}"
    return None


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
        if run.control():
            kept[f"{name}-shuffled"] = f"the control of runs.{name}"
    for name in sorted(kept.keys() & pipeline.runs.keys()):
        return f"runs.{name}: that name is kept for {kept[name]}. Rename the run."
    for name in pipeline.runs:
        for task in pipeline.tasks_of(name):
            if task not in pipeline.tasks:
                return f"runs.{name}.tasks: there is no task {task!r}. {suggest(task, pipeline.tasks)}"
            table = pipeline.tasks[task]
            if problem := pipeline.runs[name].problem(bool(table.images), bool(table.constraint)):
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


def _sweep_problem(pipeline: Pipeline, swept: list[str]) -> str | None:
    for name in swept:
        for task in pipeline.tasks_of(name):
            if "validation" not in pipeline.tasks[task].splits:
                remedy = f"Set tasks.{task}.validation, or its `validation_size`."
                return f"runs.{name}: a sweep is never chosen on the test split. {remedy}"
    return None
