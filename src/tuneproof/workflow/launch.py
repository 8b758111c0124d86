"""Hands the rounds of one start to Snakemake. The Snakefile knows it as `launch`, and wiring.py makes it."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.records.publishing import publish
from tuneproof.stages.failure import Failure, failure_of
from tuneproof.stages.freezing import renumber
from tuneproof.stages.job import Job
from tuneproof.stages.scratch import Scratch
from tuneproof.stages.stage import AnyStage
from tuneproof.workflow.named_stages import note_borrower
from tuneproof.workflow.prepare import PREPARED, TO_PREPARE, Prepared, image_link
from tuneproof.workflow.rounds import Rounds


class JobFiles:
    """What the rules ask about a job, by its name. On a cluster, the Snakemake inside a job knows only this."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.logs = Path(".snakemake", "log", scratch.folder.name)
        self.prepared = scratch.folder / PREPARED
        self.jobs: dict[str, Job] = {}
        self.pending: list[AnyStage] = []
        """What may be left to do, as it was at the start."""

    def job(self, name: str) -> Job:
        if name not in self.jobs:
            self.jobs[name] = Job.read(self.scratch.job_file(name))
        return self.jobs[name]

    def inputs(self, name: str) -> list[str]:
        return list(map(self.scratch.done_file, self.job(name).after)) or [str(self.prepared)]

    def image(self, name: str | None) -> str | None:
        image = self.job(name).stages[0].image if name else None
        return str(image_link(self.scratch, image)) if image else None

    def preparation(self) -> str:
        """Return the shell command of `prepare`."""
        if not self.pending:
            return shlex.join(["touch", str(self.prepared)])
        return shlex.join([sys.executable, "-P", "-m", "tuneproof.workflow.prepare", str(self.scratch.folder)])

    def worker(self, name: str) -> str:
        """Return the shell command that runs the job."""
        python = "python3" if self.image(name) else sys.executable
        return shlex.join([python, "-P", "-m", "tuneproof.workers", str(self.scratch.job_file(name))])


class Launch(JobFiles):
    """`make_rounds` reads and checks the pipeline."""

    def __init__(self, scratch: Scratch, make_rounds: Callable[[], Rounds]) -> None:
        super().__init__(scratch)
        self._make_rounds, self.rounds = make_rounds, make_rounds()
        self.pending = self.rounds.asked.to_prepare()
        self.failure: Failure | None = None
        """Why a later round could not be planned."""
        self._written: set[str] = set()
        # Whether such an image can be made decides the recipes, so no job is planned until `prepare` has tried.
        images = {stage.image for stage in self.pending if stage.image}
        self._untried_images = [image for image in images if image.is_optional and not image.file.exists()]
        if not self._untried_images:
            self.jobs = {job.name: job for job in self.rounds.next()}

    def start(self) -> None:
        """Write what `prepare` reads. Until this is called, as in a dry run, nothing is written."""
        self.scratch.folder.mkdir(parents=True, exist_ok=True)
        if self.pending:
            Job(stages=self.pending).write(self.scratch.folder / TO_PREPARE)

    def outputs(self) -> list[str]:
        """Return the outputs of all jobs so far. Snakemake asks again after each checkpoint, which starts a round."""
        if self.pending and self.prepared.exists() and not self.failure:
            try:
                self._start_round()
            except (InputError, OSError) as error:  # Snakemake would show a traceback, and end the running jobs.
                self.failure = failure_of(error, self.rounds.plan.results)
        jobs = [job for name, job in self.jobs.items() if name in self._written or not self.failure]
        return [str(self.prepared), *(self.scratch.done_file(job.id) for job in jobs)]

    def _start_round(self) -> None:
        if not all(image.file.exists() for image in self._untried_images):
            self.rounds, self._untried_images = self._make_rounds(), []
        self.jobs |= {job.name: job for job in self.rounds.next()}
        if not (new := [job for name, job in self.jobs.items() if name not in self._written]):
            return
        plan, prepared = self.rounds.plan, Prepared.read(self.prepared)
        publish(plan, self.rounds.asked)  # Its manifest keeps `tuneproof clean` away from the stages to be made.
        note_borrower(plan.file)
        data = plan.data
        for folder in {stage.inputs["data"] for job in new for stage in job.stages if "data" in stage.inputs}:
            renumber(data[folder])
        for job in new:
            job.stages[0].folder.parent.mkdir(parents=True, exist_ok=True)  # An image can mount only what is there.
            job.replace(stages=list(map(prepared.fill_in, job.stages))).write(self.scratch.job_file(job.name))
            self._written.add(job.name)
