"""Plans a pipeline file, again and again as decisions are made. It reads files, and writes none.

planner = Planner.for_file(Path("pipeline.toml"), Path("results"))
planner.plan().due()  # The stages up to the open decisions. Once one is made, the next plan holds what follows it.
"""

from functools import cached_property, reduce
from itertools import product
from operator import and_
from pathlib import Path

from tuneproof.config.cases import variants_on
from tuneproof.config.competitors import ImportRun
from tuneproof.config.consistency import Variants
from tuneproof.config.loading import load_pipeline, pipeline_file
from tuneproof.config.pipeline import Pipeline
from tuneproof.config.site import THIS_MACHINE, Site
from tuneproof.data.formats.text import read_text
from tuneproof.errors import InputError
from tuneproof.planning.estimates import Estimator
from tuneproof.planning.expansion import Expansion, LikelyWinner
from tuneproof.planning.placement.placer import Placer
from tuneproof.planning.placement.samplers import SamplerChooser
from tuneproof.planning.plan import Plan, PlannedRun
from tuneproof.planning.racing import Racing
from tuneproof.planning.resolve.resolver import Resolver
from tuneproof.planning.seeding import Seeder
from tuneproof.planning.survey import Surveys
from tuneproof.planning.training_stages import TrainingBuilder
from tuneproof.stages.receipts import Label
from tuneproof.stages.stage import AnyStage
from tuneproof.stages.store import STAGES, Store


def expand(file: Path, results: Path, site: Site = THIS_MACHINE) -> Plan:
    """Return the plan as it stands now, unchecked."""
    return Planner.for_file(file, results, site).plan()


class Planner:
    """It reads the pipeline file and the data once, so an edit in the middle of a run changes none of its plans."""

    def __init__(
        self, file: Path, pipeline: Pipeline, variants: Variants, results: Path, site: Site = THIS_MACHINE
    ) -> None:
        self._file, self._pipeline, self._variants, self._results = file, pipeline, variants, results.resolve()
        store = Store(self._results)
        self._resolver = resolver = Resolver(file, store.salt, pipeline.relative_to)
        self._text = read_text(file)
        self.name = name = pipeline.name or file.resolve().parent.name
        if not name or name.casefold() == STAGES or name.startswith(".") or set(name) & set("/\\\0"):
            raise resolver.error("name", f"{name!r} cannot name a folder of results. Set another `name`.")
        placer = Placer(pipeline, resolver, SamplerChooser(pipeline, resolver, variants, site), site)
        self._builder = TrainingBuilder(pipeline, resolver, store, placer, variants)
        self._levels = [self._level(task, level) for task, table in pipeline.tasks.items() for level in table.baseline]
        self._expansions: dict[Label, Expansion] = {}
        self.surveys = Surveys(
            {stage.folder: stage for splits in self._builder.splits.values() for stage in splits.values()}
        )
        self._estimator = Estimator(self.surveys, site.cores(), site)

    @classmethod
    def for_file(cls, file: Path, results: Path, site: Site = THIS_MACHINE) -> "Planner":
        pipeline, variants = load_pipeline(file := pipeline_file(file))
        try:
            pipeline = site.resolve(pipeline)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        return cls(file, pipeline, variants, results, site)

    def plan(self, likely_winner: LikelyWinner = lambda sweep, labels: 0) -> Plan:
        pipeline, builder = self._pipeline, self._builder
        for model, task in product(pipeline.model, pipeline.tasks):
            label = Label(model=model, task=task)
            if label not in self._expansions or self._expansions[label].has_new_decisions():
                self._expansions[label] = self._expand(label, likely_winner)
        expansions = self._expansions.values()
        # A test split that another task names in `also_test` stands among the splits of both.
        data = {(stage.folder, stage.label): stage for splits in builder.splits.values() for stage in splits.values()}
        shared: list[AnyStage | PlannedRun] = [
            *data.values(),
            *builder.trials.values(),
            *map(self._after_the_races, self._levels),
        ]
        return Plan(
            file=self._file.resolve(),
            text=self._text,
            folder=self._resolver.folder,
            name=self.name,
            results=self._results,
            split=pipeline.evaluate_on,
            public_names=self._resolver.public_names(pipeline.model),
            weights={name: task.weight for name, task in pipeline.tasks.items()},
            margin=pipeline.margin,
            budget=pipeline.budget_seconds,
            races=[expansion.race for expansion in expansions if expansion.race],
            price_per_hour=pipeline.price_per_hour,
            given_keys={name: task.model_fields_set for name, task in pipeline.tasks.items()},
            sequence=shared + [part for expansion in expansions for part in expansion.sequence],
            open_decisions={stage.folder for expansion in expansions for stage in expansion.open_decisions},
            alternatives=[stage for expansion in expansions for stage in expansion.alternatives],
        )

    def _expand(self, label: Label, likely_winner: LikelyWinner) -> Expansion:
        """Each model has a race on each task, with a part of the budget for each of its runs."""
        pipeline, seeder, variants = self._pipeline, Seeder(self._builder), variants_on(self._variants, label)
        racing = None
        if pipeline.budget and self._entrants[label.task]:
            share = self._entrants[label.task] / sum(self._entrants.values()) / len(pipeline.model)
            racing = Racing(seeder, variants, label, self._estimator, share)
        return Expansion(seeder, variants, label, likely_winner, racing)

    @cached_property
    def _entrants(self) -> dict[str, int]:
        """The number of runs that race on each task."""
        pipeline = self._pipeline
        return {
            task: sum(not isinstance(pipeline.runs[name], ImportRun) for name in pipeline.runs_on(task))
            for task in pipeline.tasks
        }

    def _after_the_races(self, level: PlannedRun) -> PlannedRun:
        ends = [each.at_the_end for label, each in self._expansions.items() if label.task == level.label.task]
        return level.replace(eval=level.eval.replace(when=reduce(and_, ends)))

    def _level(self, task: str, level: str) -> PlannedRun:
        label = Label(task=task, run=level)
        return PlannedRun(label=label, method=level, role="level", eval=self._builder.baseline(label))
