"""One start of the workflow: its plan, its folders, and the jobs that are left to do. The rules read it as `launch`.

Snakemake deletes a job's outputs before it runs and after it fails. So it is given only files in a scratch folder that
is new for each start. Stage folders are written by workers alone, under a lock, and two starts can share them safely.
"""

import re
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tuneproof.config.loading import pipeline_file
from tuneproof.config.pipeline import Site
from tuneproof.errors import InputError
from tuneproof.planning.checks.preflight import preflight
from tuneproof.planning.estimates import START_SECONDS, Estimator
from tuneproof.planning.expansion import expand
from tuneproof.planning.plan import Plan
from tuneproof.planning.survey import Surveys
from tuneproof.records.files import RecordStore
from tuneproof.records.folders import folder_name
from tuneproof.records.publishing import expected_winner
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.devices import card_bytes, gpu_ids
from tuneproof.stages.backlog import BACKLOG, Backlog, ShortJob, finish_mark
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.receipts import RECIPE
from tuneproof.stages.recipes import EvalRecipe, TrainRecipe
from tuneproof.stages.stage import AnyStage, DataStage, ScoringStage, Stage
from tuneproof.storage import Frozen
from tuneproof.streams import harmless

SCRATCH_VARIABLE = "TUNEPROOF_SCRATCH"
REQUEST_VARIABLE = "TUNEPROOF_REQUEST"
"""`tuneproof run` puts its arguments here, as JSON with the keys of `--config`."""
AGENDA, PREPARED = "agenda.json", "prepared"
AGAIN = "again"
"""This file in the scratch folder says that an image that "auto" counted on cannot be made, so the plan is void."""
MAX_SIDE_BY_SIDE = 4
MAX_NAME_BYTES = 32
"""Slurm's executor joins all the wildcards of a job into one folder's name, which must fit in 255 bytes."""


def checked_plan(pipeline: Path, results: Path, site: Site | None = None) -> tuple[Plan, Surveys]:
    """Expand the pipeline file, and run every check that needs no model."""
    if results.exists() and not results.is_dir():
        raise InputError(f"{results}: this is a file. Name a folder for the results.")
    name = folder_name(pipeline_file(pipeline), results)
    recorded = partial(expected_winner, RecordStore(results / name))
    plan = expand(pipeline, results, site, recorded).model_copy(update={"name": name})
    preflight(plan, surveys := Surveys(plan))
    return plan, surveys


def plan_to_run(pipeline: Path, results: Path, site: Site | None = None) -> Plan:
    """Return the checked plan, and warn of stages that would not fit the card. An estimate is no ground to refuse."""
    plan, surveys = checked_plan(pipeline, results, site)
    warn_of_data(pending := plan.pending())
    estimator = Estimator(surveys, threads=1)
    on_cards = [stage for stage in pending if stage.gpus]
    if on_cards and card_bytes():
        titles = defaultdict(list)
        for stage in on_cards:
            if (fit := estimator.fit(stage)) and fit.fits is False:
                titles[str(fit)].append(title(plan, stage))
        for finding, (first, *others) in titles.items():
            alike = f" (like {len(others)} more)" if others else ""
            print(f"warning: by an estimate, {first}{alike} {finding}.", file=sys.stderr)
    seconds = {stage.folder: work for stage in pending if (work := _work_seconds(stage, estimator)) is not None}
    return plan.model_copy(update={"work_seconds": seconds})


def _work_seconds(stage: Stage, estimator: Estimator) -> int | None:
    """Return None if the time cannot be told. Users' code, servers and judges may take any time."""
    if isinstance(stage, ScoringStage) and (stage.code or stage.servers() or stage.judges):
        return None
    if stage.recipe.kind == "prove":
        return 0
    estimate = estimator.estimate(stage)
    return estimate.seconds - START_SECONDS if estimate and estimate.seconds else None


def warn_of_data(pending: Iterable[Stage]) -> None:
    """Say what is passed over in each source that has yet to be frozen, so that later runs do not say it again."""
    stages = [stage for stage in pending if isinstance(stage, DataStage)]
    lines = [
        f"warning: {name}: {caution}"
        for stage in stages
        for name, cautions in zip(SplitSource.of(stage).names, stage.outline.cautions, strict=True)
        for caution in cautions
    ]
    lines += [
        f"note: {SplitSource.of(stage).name}: {sentence}"
        for stage in stages
        if stage.outline.overlap
        for sentence in stage.outline.overlap.sentences("training" if stage.label.split == "train" else "validation")
    ]
    for line in dict.fromkeys(lines):
        print(harmless(line), file=sys.stderr)


def shown_model(plan: Plan, stage: Stage) -> str | None:
    """Return the name of the stage's model, if the pipeline has several."""
    return plan.public_names.get(str(stage.label.model)) if len(plan.public_names) > 1 else None


def title(plan: Plan, stage: Stage) -> str:
    return stage.model_copy(update={"shown_model": shown_model(plan, stage)}).title


def new_scratch() -> Path:
    return Path(".snakemake", "tuneproof", f"{time.strftime('%Y-%m-%dT%H%M%S')}-{uuid.uuid4().hex[:8]}")


class Agenda(Frozen):
    """This is a launch as it is saved in its scratch folder, for the jobs to read."""

    plan: Plan
    asked: Plan | None
    pending: list[AnyStage]
    """It is fixed once: another command may finish a stage meanwhile, and all jobs must still agree."""


class Launch:
    """`plan` is the whole pipeline, and `asked` the part of it to run. Stages go by the names of their folders."""

    def __init__(
        self, plan: Plan, scratch: Path | None = None, asked: Plan | None = None, pending: list[AnyStage] | None = None
    ) -> None:
        self.plan = plan
        self.asked = asked or plan
        self.scratch = scratch or new_scratch()
        self.logs = Path(".snakemake", "log", self.scratch.name)
        self.pending = {stage.folder.name: stage for stage in (self.asked.pending() if pending is None else pending)}
        # A proof and the evaluation after it are one job, so that the model is loaded once.
        self._evaluation_after: dict[str, str] = {}
        for run in self.asked.runs:
            proof = self.pending.get(run.prove.folder.name) if run.prove else None
            evaluation = self.pending.get(run.eval.folder.name)
            if proof and evaluation and proof.sweeps() == evaluation.sweeps():
                self._evaluation_after.setdefault(proof.folder.name, evaluation.folder.name)
        self._proof_before = {evaluation: proof for proof, evaluation in self._evaluation_after.items()}

    @classmethod
    def saved(cls, scratch: Path) -> "Launch":
        agenda = Agenda.read(scratch / AGENDA)
        return cls(agenda.plan, scratch, agenda.asked, agenda.pending)

    def save(self) -> None:
        asked = None if self.asked is self.plan else self.asked
        Agenda(plan=self.plan, asked=asked, pending=list(self.pending.values())).write(self.scratch / AGENDA)

    def recipe_file(self, name: str) -> str:
        """Return the job file, which holds the stage's recipe with its paths on this machine."""
        return str(self.scratch / name / RECIPE)

    def job_pattern(self, kinds: str) -> str:
        """Return the wildcards of a rule for these kinds of stage, as a path. `-n`, `--dag` and the logs show them."""
        stage = f"{{stage,({kinds})-[^/]+}}"
        if kinds == "data":
            return f"{{task}}/{{split}}/{stage}"
        pattern = f"{{task}}/{{run}}/seed-{{seed}}/{stage}"
        return f"{{model}}/{pattern}" if len(self.plan.public_names) > 1 else pattern

    def done_file(self, name: str) -> str:
        """Return the output of the job that runs the stage. It is `job_pattern`, filled in."""
        stage = self.pending[self._evaluation_after.get(name, name)]
        names = stage.label.model_dump() | {"model": shown_model(self.plan, stage)}
        wildcards = {key: _as_wildcard(value) for key, value in names.items()}
        path = self.job_pattern(stage.recipe.kind).rpartition("/{stage")[0].format(**wildcards)
        return str(self.scratch / "done" / path / stage.folder.name)

    def job(self, name: str) -> dict[str, list[str]]:
        """Return a job's inputs: the recipes that it runs, and the jobs that it waits for."""
        recipes = list(map(self.recipe_file, self._stages_of(name)))
        return {"recipes": recipes, "after": sorted(map(self.done_file, self._awaited(name)))}

    def finish_mark(self, name: str) -> Path:
        return finish_mark([Path(self.recipe_file(name))])

    def save_backlog(self) -> None:
        """Let workers go on with other jobs, of those whose time can be told."""
        jobs = []
        for name in self.pending:
            folders = [self.pending[stage].folder for stage in self._stages_of(name)]
            if name not in self._evaluation_after and all(folder in self.plan.work_seconds for folder in folders):
                job_files = [Path(self.recipe_file(folder.name)) for folder in folders]
                after = list(map(self.finish_mark, sorted(self._awaited(name))))
                seconds = sum(self.plan.work_seconds[folder] for folder in folders)
                jobs.append(ShortJob(job_files=job_files, after=after, seconds=seconds))
        Backlog(jobs=jobs).write(self.scratch / BACKLOG)

    def _stages_of(self, job: str) -> list[str]:
        """Return the stages that a job runs. It goes by the name of the last."""
        return [self._proof_before[job], job] if job in self._proof_before else [job]

    def _awaited(self, job: str) -> set[str]:
        needed = {folder.name for stage in self._stages_of(job) for folder in self.pending[stage].needs()}
        return {self._evaluation_after.get(stage, stage) for stage in needed & self.pending.keys()} - {job}

    def image(self, name: str | None) -> str | None:
        """Return a link in the scratch folder, because Snakemake takes no image whose path has a space."""
        image = self.pending[name].image if name else None
        return str(self.scratch / f"{image.definition[:12]}.sif") if image else None

    def python(self, name: str) -> str:
        return "python3" if self.pending[name].image else sys.executable

    def threads(self, name: str, usual: int, cores: int) -> int:
        """Return a training's threads: a share for each GPU. On a CPU, a backend on Ray takes the whole machine."""
        recipe = self.pending[name].recipe
        assert isinstance(recipe, TrainRecipe)
        if recipe.runtime.gpus:
            return usual * recipe.runtime.gpus
        return cores if BACKENDS[recipe.backend].runs_on_ray else usual


def _as_wildcard(value: str | int | None) -> str:
    """Return a name without what a path, a shell or a cluster's command line would trip over."""
    encoding = sys.getfilesystemencoding()
    word = re.sub(r"[^\w.-]+", "_", "none" if value is None else str(value))
    return word.encode(encoding, "ignore")[:MAX_NAME_BYTES].decode(encoding, "ignore").strip(".") or "_"


def threads_per_stage(plan: Plan, cores: int) -> int:
    """Share the cores among the runs that can go side by side; with GPUs, that is one on each.

    It looks at the whole plan, not at what is left or was asked for, so a resumed run gets the threads, and thus the
    rounding, that it had before.
    """
    trainings = [run.train for run in plan.runs if run.train]
    if any(isinstance(stage.recipe, EvalRecipe) and stage.recipe.runtime.gpus for stage in plan.stages()):
        return max(1, cores // max(1, len(gpu_ids())))
    if not trainings:
        return cores
    leaves = {stage.folder for stage in trainings} - {folder for stage in trainings for folder in stage.needs()}
    fewest = cores // (MAX_SIDE_BY_SIDE + 1) + 1
    return max(cores // min(len(leaves), cores, MAX_SIDE_BY_SIDE), fewest)
