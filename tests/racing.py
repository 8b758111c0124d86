"""A small race with a given pace, for the tests that run it here, on Slurm and on verl."""

import shutil
from contextlib import contextmanager

import pytest

from tuneproof.stages.race import Pace, Timing
from tuneproof.workers.stages import race as worker

RUNS = {
    "few": {"method": "prompt"},
    "sft": {"method": "sft"},
    "grpo": {"method": "grpo", "start_from": "sft", "batch_size": 2, "group_size": 4},
}
EVEN_TIMING = """
def _timing(work):
    steps, is_new = work.candidate.steps, work.evaluation not in work.shared
    return Timing(pace=Pace(step=float(steps > 0), setup=2, scoring=2), seconds=is_new * (4 + steps - work.resumed))
"""
"""A step takes a second, and all else of a candidate four, so that the tiny model races the same on any machine."""
AT_AN_EVEN_PACE = {"in": "tuneproof.workers.stages.race", "run": EVEN_TIMING}


@contextmanager
def even_pace():
    exec(EVEN_TIMING, names := {"Pace": Pace, "Timing": Timing})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "_timing", names["_timing"])
        yield


def with_budget(project, budget, **runs):
    project.config["budget"] = budget
    project.task.update(validation_size=20, baseline="majority")
    project.runs.update(runs)
    return project


def copy_the_pace(source, project):
    for file in source.results.glob("stages/race-*/pace.json"):
        (folder := project.results / "stages" / file.parent.name).mkdir(parents=True)
        shutil.copy(file, folder)


def race_of(project):
    return project.plan().races[0].race


def adapters(project):
    """The bytes of each final adapter, by run and seed."""
    trainings = {(run.label.run, run.label.seed): run.train.folder for run in project.plan().runs if run.train}
    return {key: (folder / "adapter" / "adapter_model.safetensors").read_bytes() for key, folder in trainings.items()}
