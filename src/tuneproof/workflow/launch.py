"""One start of the workflow: its plan, its scratch folder, and the jobs that are left to do.

Snakemake deletes a job's outputs before it runs and after it fails. So it is given only files in a scratch folder of
this start's own. Stage folders are written by workers alone, under a lock, and two starts can share them safely.
"""

import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from tuneproof.config.pipeline import Site
from tuneproof.errors import Exit, InputError
from tuneproof.planning.expansion import expand
from tuneproof.planning.plan import Plan
from tuneproof.planning.preflight import preflight
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.devices import gpu_ids
from tuneproof.stages.job import Stage
from tuneproof.stages.receipts import RECIPE
from tuneproof.stages.recipes import EvalRecipe, TrainRecipe
from tuneproof.storage import Frozen

DEFAULT_PIPELINE, DEFAULT_RESULTS = "pipelines/quickstart/pipeline.toml", "results"
SCRATCH_VARIABLE = "TUNEPROOF_SCRATCH"
REQUEST_VARIABLE = "TUNEPROOF_REQUEST"
"""The pipeline file and the results of `tuneproof run`."""
KEYS = ("pipeline", "results", "device")
AGENDA = "agenda.json"
AGAIN = "again"
"""In the scratch folder: an image that "auto" counted on cannot be made, so the plan must be made again."""
MAX_SIDE_BY_SIDE = 4


def checked_plan(pipeline: Path, results: Path, site: Site | None = None) -> tuple[Plan, Surveys]:
    if results.exists() and not results.is_dir():
        raise InputError(f"{results}: this is a file. Name a folder for the results.")
    plan = expand(pipeline, results, site)
    preflight(plan, surveys := Surveys(plan))
    return plan, surveys


def shown_model(plan: Plan, stage: Stage) -> str | None:
    """Return the name of the stage's model, if the pipeline has several."""
    return plan.public_names.get(str(stage.label.model)) if len(plan.public_names) > 1 else None


def new_scratch() -> Path:
    return Path(".snakemake", "tuneproof", uuid.uuid4().hex[:12])


class Agenda(Frozen):
    plan: Plan
    pending: list[Stage]
    """Fixed once: another command may finish a stage meanwhile, and all jobs must still agree on what there is."""


class Launch:
    def __init__(self, plan: Plan, scratch: Path | None = None, pending: list[Stage] | None = None) -> None:
        self.plan = plan
        self.scratch = scratch or new_scratch()
        self.pending = {stage.folder.name: stage for stage in (plan.pending() if pending is None else pending)}
        # A proof and the evaluation after it are one job, so that the model is loaded once.
        self._together: dict[str, str] = {}
        for target in plan.runs:
            proof, evaluation = (
                self.pending.get(one.folder.name) if one else None for one in (target.prove, target.eval)
            )
            if proof and evaluation and proof.sweeps() == evaluation.sweeps():
                self._together.setdefault(proof.folder.name, evaluation.folder.name)
        self._proofs = {evaluation: proof for proof, evaluation in self._together.items()}

    @classmethod
    def saved(cls, scratch: Path) -> "Launch":
        agenda = Agenda.read(scratch / AGENDA)
        return cls(agenda.plan, scratch, agenda.pending)

    @staticmethod
    def inherited_scratch() -> Path:
        """Relative, as it was when it was made: Snakemake takes a job's files by their names."""
        return Path(os.path.relpath(os.environ[SCRATCH_VARIABLE]))

    @classmethod
    def from_config(cls, config: dict[str, Any], demands_images: bool) -> "Launch":
        """For the Snakefile. `tuneproof run` has planned already, unless it was given a profile."""
        try:
            if unknown := config.keys() - set(KEYS):
                raise InputError(f"--config: unknown key {min(unknown)!r}. Choose from: {', '.join(KEYS)}.")
            if (device := config.get("device", "auto")) not in ("auto", "cpu", "cuda"):
                raise InputError(f"--config: unknown device {device!r}. Choose from: auto, cpu, cuda.")
            site = Site(device=device, demands_images=demands_images)
            if request := os.environ.get(REQUEST_VARIABLE):
                if site == Site() and ((scratch := cls.inherited_scratch()) / AGENDA).exists():
                    return cls.saved(scratch)
                file, folder = map(Path, json.loads(request))
                return cls(checked_plan(file, folder, site)[0], cls.inherited_scratch())
            pipeline, results = config.get("pipeline", DEFAULT_PIPELINE), config.get("results", DEFAULT_RESULTS)
            return cls(checked_plan(Path(str(pipeline)), Path(str(results)), site)[0])
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(Exit.BAD_INPUT) from None

    def save(self) -> None:
        Agenda(plan=self.plan, pending=list(self.pending.values())).write(self.scratch / AGENDA)

    def recipe_file(self, name: str) -> str:
        """A stage's recipe with its paths on this machine. The folder's name ends in the fingerprint."""
        return str(self.scratch / name / RECIPE)

    def done_file(self, name: str) -> str:
        return str(self.scratch / self._together.get(name, name) / "done")

    def job(self, name: str) -> dict[str, list[str]]:
        """A job's inputs: the recipes that it runs, and the jobs that it waits for."""
        stages = [self.pending[one] for one in (self._proofs.get(name), name) if one]
        needed = {folder.name for stage in stages for folder in stage.needs()} & self.pending.keys()
        waits = {self.done_file(one) for one in needed} - {self.done_file(name)}
        return {"recipes": [self.recipe_file(stage.folder.name) for stage in stages], "after": sorted(waits)}

    def image(self, name: str | None) -> str | None:
        """A link in the scratch folder, because Snakemake takes no image whose path has a space."""
        image = self.pending[name].image if name else None
        return str(self.scratch / f"{image.definition[:12]}.sif") if image else None

    def python(self, name: str) -> str:
        return "python3" if self.pending[name].image else sys.executable

    def threads(self, name: str, usual: int, cores: int) -> int:
        """A training has a share for each of its GPUs. On a CPU, verl's many processes take the machine."""
        recipe = self.pending[name].recipe
        assert isinstance(recipe, TrainRecipe)
        return usual * recipe.runtime.gpus or (cores if BACKENDS[recipe.backend].runs_on_ray else usual)


def threads_per_stage(plan: Plan, cores: int) -> int:
    """Shares the cores among the runs that can go side by side; with GPUs, that is one on each.

    It looks at the whole plan, not at what is left, so a resumed run gets the threads, and thus the rounding, that it
    had before.
    """
    trainings = [target.train for target in plan.runs if target.train]
    if any(isinstance(one.recipe, EvalRecipe) and one.recipe.runtime.gpus for one in plan.stages()):
        return max(1, cores // max(1, len(gpu_ids())))
    if not trainings:
        return cores
    leaves = {stage.folder for stage in trainings} - {folder for stage in trainings for folder in stage.needs()}
    fewest = cores // (MAX_SIDE_BY_SIDE + 1) + 1
    return max(cores // min(len(leaves), cores, MAX_SIDE_BY_SIDE), fewest)
