"""Plans one start of a pipeline in rounds: each gives the jobs up to the decisions that are still open.

    rounds = Rounds(Path("pipeline.toml"), Path("results"))
    while jobs := rounds.next():
        ...  # Run them. If one made a decision, the next round has what follows from it.

Snakemake does this through launch.py, and asks for a round as soon as any decision is made. Nothing here writes a file.
"""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from tuneproof.config.loading import pipeline_file
from tuneproof.config.site import THIS_MACHINE, Site
from tuneproof.errors import InputError
from tuneproof.planning.checks.budget import require_a_fair_budget
from tuneproof.planning.checks.preflight import preflight
from tuneproof.planning.estimates import Estimator
from tuneproof.planning.jobs import JobMaker, require_servers_in_reach, threads_per_stage
from tuneproof.planning.planner import Planner
from tuneproof.records.folders import folder_name, records_folder
from tuneproof.records.publishing import recorded_winner
from tuneproof.stages.job import Job
from tuneproof.workflow.selection import select


class Rounds:
    """`plan` is the whole pipeline, and `asked` the part that matches `patterns` and `methods`, if there are any.

    Every check that needs no model is made at once, also on what follows the open decisions.
    """

    def __init__(
        self,
        file: Path,
        results: Path,
        site: Site = THIS_MACHINE,
        patterns: Collection[str] = (),
        methods: Collection[str] = (),
        cores: int = 1,
    ) -> None:
        if results.exists() and not results.is_dir():
            raise InputError(f"{results}: this is a file. Name a folder for the results.")
        self.site, self._name = site, folder_name(pipeline_file(file), results)
        self._planner = Planner.for_file(file, results, site)
        self._likely_winner = partial(recorded_winner, records_folder(pipeline_file(file), results, self._name))
        self._select = partial(select, patterns=patterns, methods=methods)
        self.replan()
        self.surveys = self._planner.surveys
        preflight(self.plan.replace(sequence=[*self.plan.sequence, *self.plan.alternatives]), self.surveys)
        require_a_fair_budget(self.plan)
        require_servers_in_reach(self.asked, site)
        self.estimator = Estimator(self.surveys, threads=1, site=site)
        self._jobs = JobMaker(self.estimator, site, threads_per_stage(self.plan, cores), cores)

    def replan(self) -> None:
        """Take in the decisions that have been made since the last plan."""
        self.plan = self._planner.plan(self._likely_winner).replace(name=self._name)
        self.asked = self._select(self.plan)

    def next(self) -> list[Job]:
        """Return the jobs that no earlier round had, in an order in which they can run."""
        self.replan()
        return self._jobs.new_jobs(self.asked)
