"""Narrows a plan to the runs that `--only` or a method's target asks for, and what they need. A launch calls it."""

import fnmatch
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from tuneproof.config.pipeline import BASE, RUN_TABLES
from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan, PlannedRun, stages_of
from tuneproof.stages.stage import AnyStage, GateStage


def select(plan: Plan, patterns: Collection[str], methods: Collection[str]) -> Plan:
    """Return the part of the plan for the runs that match a pattern, if there are any, and likewise a method."""
    if not (patterns or methods):
        return plan
    runs = plan.runs
    if patterns:
        names = {name for pattern in patterns for name in _matching_runs(pattern, runs)}
        runs = [run for run in runs if (run.label.trained_on or run.label.task, run.label.run) in names]
    if methods:
        used = {run.method for run in runs if run.method in RUN_TABLES}
        if unused := set(methods) - used:
            among = f" among {', '.join(patterns)}" if patterns else ""
            remedy = f"Choose from: {', '.join(['all', *sorted(used)])}."
            raise InputError(f"{plan.name}: no run{among} has the method {min(unused)!r}. {remedy}")
        runs = [run for run in runs if run.method in methods]
    return plan.replace(sequence=_with_needs(runs, plan))


def _matching_runs(pattern: str, runs: list[PlannedRun]) -> set[tuple[str, str]]:
    names = dict.fromkeys((run.label.task, str(run.label.run)) for run in runs if not run.label.trained_on)
    matches: set[tuple[str, str]] = set()
    # A name may hold a slash, so each slash is tried as the one between task and run.
    for slash in (index for index, character in enumerate(pattern) if character == "/"):
        tasks = _matching(pattern[:slash], {task for task, _ in names})
        run_names = _matching(pattern[slash + 1 :], {run for _, run in names})
        matches |= {(task, run) for task, run in names if task in tasks and run in run_names}
    if not matches:
        choices = ", ".join(f"{task}/{run}" for task, run in names)
        raise InputError(f"only: {pattern!r} matches no TASK/RUN. Choose from: {choices}.")
    return matches


def _matching(glob: str, names: set[str]) -> list[str]:
    """Return the names that match. A name stands for itself alone, even if it looks like a glob."""
    return [glob] if glob in names else fnmatch.filter(names, glob)


def _with_needs(runs: list[PlannedRun], plan: Plan) -> list[AnyStage | PlannedRun]:
    """Return the runs with all that they need, in the plan's order. A needed run is taken whole, so it gets a score."""
    makers: dict[Path, list[AnyStage | PlannedRun]] = defaultdict(list)
    for part in plan.sequence:
        is_transfer = isinstance(part, PlannedRun) and part.role == "transfer"  # Nothing needs one.
        for stage in () if is_transfer else stages_of(part):
            if not isinstance(stage, GateStage):  # Runs can share one. The run that is needed comes with its proof.
                makers[stage.folder].append(part)
    scored = {(run.label.model, run.label.task) for run in runs}
    bases = [run for run in plan.runs if run.method == BASE and (run.label.model, run.label.task) in scored]
    queue: list[AnyStage | PlannedRun] = [*runs, *bases]
    taken = set()
    while queue:
        if id(part := queue.pop()) not in taken:
            taken.add(id(part))
            stages = stages_of(part)
            needed = {folder for stage in stages for folder in stage.needs()} - {stage.folder for stage in stages}
            queue += [maker for folder in needed for maker in makers[folder]]
    return [part for part in plan.sequence if id(part) in taken]
