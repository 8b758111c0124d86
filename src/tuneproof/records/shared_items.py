"""Counts the test items that two tasks have in common, which widen the interval of the average across tasks.

The ids in records of format 2 differ between test sets, so publishing counts from the stages and tells the manifest.
"""

from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan
from tuneproof.records.files import SharedItems, read_manifest
from tuneproof.records.runs import current_runs
from tuneproof.stages.receipts import altered


class _TestSet(NamedTuple):
    ids: set[str]
    recipe: dict[str, Any]


def shared_in_stages(plan: Plan, folder: Path) -> SharedItems:
    """Count from the plan's data stages. While one is missing, as in a fresh clone, keep the counts in `folder`."""
    data = plan.data
    tested = {run.label.task: data[run.eval.inputs["data"]] for run in plan.runs if run.role == "ranked"}
    if len(tested) < 2:
        return {}
    if any(altered(stage.folder) for stage in tested.values()):
        try:
            return known_shared_items(folder)
        except (InputError, OSError):
            return {}
    return _counts(
        {
            task: _TestSet({example.id for example in read_examples(stage.folder)}, stage.recipe.plain())
            for task, stage in tested.items()
        }
    )


def known_shared_items(folder: Path) -> SharedItems:
    """Return the counts of a pipeline's manifest. If that is of format 1, count from the records of that format."""
    manifest = read_manifest(folder)
    if manifest.shared_items is not None or len(manifest.weights) < 2:
        return manifest.shared_items or {}
    tested = {}
    for run in current_runs(folder):
        if run.record and run.record.format == 1 and run.scores and run.entry.role != "candidate":
            tested[run.entry.label.task] = _TestSet(set(run.scores.items), run.record.recipes.get("eval_data", {}))
    return _counts(tested)


def _counts(tested: dict[str, _TestSet]) -> SharedItems:
    counts: SharedItems = {}
    for task, other in permutations(sorted(tested), 2):
        if count := _count(tested[task], tested[other]):
            counts.setdefault(task, {})[other] = count
    return counts


def _count(first: _TestSet, second: _TestSet) -> int:
    # The first release's recipes name the rows by their source alone.
    rows, other_rows = (each.recipe.get("rows") or each.recipe.get("source") for each in (first, second))
    # An item's id covers its system message and its template, so another wording of the same rows has other ids.
    if rows == other_rows and first.recipe.get("columns") != second.recipe.get("columns"):
        return min(len(first.ids), len(second.ids))
    return len(first.ids & second.ids)
