"""Reads a run's `cases`: the values that it has on only one task or model. loading.py checks each like a variant."""

import json
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any

from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import Pipeline
from tuneproof.errors import InputError, suggest
from tuneproof.stages.receipts import Label

CASES, TASK, MODEL = "cases", "task", "pipeline_model"


def case_tables(
    cases: Any, pipeline: Pipeline, run: str, is_unswept: bool, allowed: Collection[str], where: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the key of each task and model that has a case, with its values. A later case goes before an earlier."""
    if not (isinstance(cases, list) and all(isinstance(case, dict) for case in cases)):
        raise InputError(f"{where}: write each as a table, under [[runs.{run}.{CASES}]].")
    if pipeline.budget or not is_unswept:
        raise InputError(f"{where}: a sweep or a `budget` chooses the values for each task. Remove one of them.")
    choices = {TASK: pipeline.tasks_of(run), MODEL: pipeline.model}
    for key, value in (pair for case in cases for pair in case.items()):
        if key in choices and value not in choices[key]:
            raise InputError(f"{where}.{key}: the run has no {value!r}. {suggest(str(value), choices[key])}")
        if key not in (*choices, "seeds", *allowed):
            raise InputError(f"{where}.{key}: a case takes only `seeds` and the keys that can be swept. Remove it.")
    for task, model in product(*choices.values()):
        fitting = [case for case in cases if (case.get(TASK, task), case.get(MODEL, model)) == (task, model)]
        if values := {key: value for case in fitting for key, value in case.items() if key not in choices}:
            yield _key(task, model), values


def variants_on(variants: Variants, label: Label) -> Variants:
    """Return each run's variants on one task and model. A run with cases has only one."""
    key = _key(label.task, str(label.model))
    return {name: {None: own.get(key, own[None])} if None in own else own for name, own in variants.items()}


def _key(task: str, model: str) -> str:
    return json.dumps([task, model])
