"""Expands a pipeline file into a plan: model x task x run x swept values x seed. It reads files, and writes none."""

import math
from collections.abc import Callable, Iterator
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path

from tuneproof.config.competitors import Competitor, ImportRun, PromptRun
from tuneproof.config.consistency import Variants
from tuneproof.config.loading import load_pipeline, pipeline_file
from tuneproof.config.pipeline import BASE, AnyRun, Pipeline, Site
from tuneproof.errors import InputError
from tuneproof.methods.spec import Run
from tuneproof.planning.building import Builder
from tuneproof.planning.placement.placer import Placer
from tuneproof.planning.placement.samplers import SamplerChooser
from tuneproof.planning.plan import Plan, PlannedRun, Role
from tuneproof.planning.resolve.resolver import Resolver
from tuneproof.stages.conditions import Conditions
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import ChooseRecipe, Split
from tuneproof.stages.stage import AnyStage, EvalStage, GateStage, Stage, TeachStage
from tuneproof.stages.store import STAGES, Store

SeedRuns = list[PlannedRun]
"""These are the runs of one recipe, in the order of the pipeline's seeds."""
Winners = tuple[tuple[Path, int], ...]
"""Each pair is the stage that decides a sweep, and the candidate that must win it."""
RecordedWinner = Callable[[ChooseRecipe], int | None]
"""This tells which candidate won a sweep by the records alone, as in a fresh clone."""
MOST_VERSIONS = 8
"""A run is planned for every outcome of the sweeps before it, unless that makes more trainings a seed than this."""


def expand(file: Path, results: Path, site: Site | None = None, recorded: RecordedWinner | None = None) -> Plan:
    pipeline, variants = load_pipeline(file := pipeline_file(file))
    if site and site.demands_images:
        if pipeline.container == "none":
            raise InputError(f'{file}: container: it is "none", but the profile demands an image. Change one of them.')
        pipeline = pipeline.model_copy(update={"container": "apptainer"})
    if site and pipeline.device == "auto":
        pipeline = pipeline.model_copy(update={"device": site.device})
    return expand_loaded(file, pipeline, variants, results, recorded)


def expand_loaded(
    file: Path,
    pipeline: Pipeline,
    variants: Variants,
    results: Path,
    recorded: RecordedWinner | None = None,
) -> Plan:
    store = Store(results.resolve())
    resolver = Resolver(file, store.salt)
    name = pipeline.name or resolver.folder.name
    if not name or name.casefold() == STAGES or name.startswith(".") or any(character in name for character in "/\\\0"):
        raise resolver.error("name", f"{name!r} cannot name a folder of results. Set another `name`.")
    placer = Placer(pipeline, resolver, SamplerChooser(pipeline, resolver, variants))
    builder = Builder(pipeline, resolver, store, placer, variants)
    # A test split that another task names in `also_test` stands among the splits of both.
    data = {(stage.folder, stage.label): stage for splits in builder.splits.values() for stage in splits.values()}
    sequence: list[AnyStage | PlannedRun] = list(data.values())
    for task_name, task in pipeline.tasks.items():
        for level in task.baseline:
            label = Label(task=task_name, run=level)
            sequence.append(PlannedRun(label=label, method=level, role="level", eval=builder.baseline(label)))
    guesses: dict[Path, int] = {}
    for model, task_name in product(pipeline.model, pipeline.tasks):
        expander = _RunExpander(builder, variants, Label(model=model, task=task_name), recorded)
        sequence += expander.expand()
        guesses |= expander.guesses
    sequence[len(data) : len(data)] = builder.trials.values()
    return Plan(
        file=file.resolve(),
        name=name,
        results=results.resolve(),
        split=pipeline.evaluate_on,
        public_names=resolver.public_names(pipeline.model),
        weights={task_name: task.weight for task_name, task in pipeline.tasks.items()},
        price_per_hour=pipeline.price_per_hour,
        given_keys={task_name: task.model_fields_set for task_name, task in pipeline.tasks.items()},
        sequence=sequence,
        guesses=Conditions(choices=tuple(guesses.items())),
    )


def _distinct(seeds: SeedRuns) -> SeedRuns:
    """A run that no seed changes stands for every seed in a sweep's choice, but is scored and listed only once."""
    return list({planned.label: planned for planned in seeds}.values())


class _RunExpander:
    """Expands the runs of one model on one task.

    A sweep's winner is not known when planning. So whatever follows a sweep is planned for every candidate, on the
    condition that it wins, and the stages of the others never run. Along a chain of sweeps those versions
    multiply, so past MOST_VERSIONS the plan guesses the winners, and the workflow plans again if it guessed wrong.
    """

    def __init__(
        self,
        builder: Builder,
        variants: Variants,
        label: Label,
        recorded: RecordedWinner | None,
    ) -> None:
        self.builder, self.pipeline, self.variants, self.label = builder, builder.pipeline, variants, label
        self.outcomes: dict[str, list[SeedRuns]] = {}
        """For each run, this holds one alternative for each way in which the sweeps up to it can end."""
        self.references: dict[str, EvalStage] = {}
        """For each run with a teacher from outside the pipeline, this holds that teacher's evaluation."""
        self.guesses: dict[Path, int] = {}
        self.recorded = recorded
        self.recorded_winners: dict[Path, int] = {}

    def expand(self) -> Iterator[AnyStage | PlannedRun]:
        pipeline, label = self.pipeline, self.label.model_copy(update={"run": BASE})
        self.base = self.builder.evaluate(label, None, pipeline.evaluate_on, Conditions())
        yield PlannedRun(label=label, method=BASE, eval=self.base)
        for name in TopologicalSorter({run: pipeline.needs(run).values() for run in pipeline.runs}).static_order():
            if label.task not in pipeline.tasks_of(name):
                continue
            yield from self._reference(name)
            needs, self.outcomes[name] = pipeline.needs(name), []
            outcomes = [self.outcomes[needed] for needed in needs.values()]
            if math.prod(map(len, outcomes)) * len(self.variants[name]) > MOST_VERSIONS:
                outcomes = list(map(self._guess, outcomes))
            for combination in product(*outcomes):
                choices = dict.fromkeys(choice for seeds in combination for choice in seeds[0].eval.when.choices)
                if len(dict(choices.keys())) == len(choices):  # Parent and teacher agree on every sweep's winner.
                    yield from self._run(name, dict(zip(needs, combination, strict=True)), tuple(choices))

    def _guess(self, outcomes: list[SeedRuns]) -> list[SeedRuns]:
        """Keep the expected outcome, and also the one that the records describe, so that the table keeps its rows."""
        kept = []
        for seeds in outcomes:
            when = seeds[0].eval.when
            if when.is_expected():
                self.guesses.update(when.choices)
                kept.append(seeds)
            elif all(self.recorded_winners[sweep] == index for sweep, index in when.choices):
                kept.append(seeds)
        return kept

    def _reference(self, name: str) -> Iterator[PlannedRun]:
        """Yield the evaluation of a run's teacher from outside the pipeline, once for each distinct teacher."""
        if not isinstance(run := self.pipeline.runs[name], Run):
            return
        teacher = self.builder.teacher(self.label.model_copy(update={"run": name}), run)
        if not (teacher and teacher.name and run.scores_its_teacher):
            return
        known = {stage.label.run: stage for stage in self.references.values()}
        for title in (f"teacher {teacher.name}", f"teacher of {name}"):
            label = self.label.model_copy(update={"run": title})
            stage = self.builder.evaluate(label, None, self.pipeline.evaluate_on, Conditions(), teacher)
            self.references[name] = stage
            if title not in known:
                yield PlannedRun(label=label, method="teacher", role="reference", eval=stage)
            if known.get(title, stage).folder == stage.folder:
                return

    def _teacher_and_student_scores(self, name: str, run: Run, earlier: dict[str, PlannedRun]) -> tuple[Path, ...]:
        teacher = earlier["teacher"].eval if "teacher" in earlier else self.references.get(name)
        teacher = self.base if run.named_teacher in (BASE, self.label.model) else teacher
        student = earlier["start_from"].eval if "start_from" in earlier else self.base
        return (teacher.folder, student.folder) if teacher else ()

    def _run(self, name: str, needed: dict[str, SeedRuns], choices: Winners) -> Iterator[AnyStage | PlannedRun]:
        """Yield one run. A sweep first yields its candidates and the choice, and then each candidate as the winner."""
        variants, won = self.variants[name], [choices]
        if None not in variants:
            candidates = [
                self._seeds(name, variant, run, needed, choices, choices, is_candidate=True)
                for variant, run in variants.items()
            ]
            label = self.label.model_copy(update={"run": name})
            choice = self.builder.choose(label, candidates, Conditions(choices=choices))
            yield from (planned for seeds in candidates for planned in _distinct(seeds))
            yield choice
            receipt = choice.receipt()
            winner = receipt.chosen if receipt else self.recorded(choice.recipe) if self.recorded else None
            self.recorded_winners[choice.folder] = winner or 0
            won = [(*choices, (choice.folder, index)) for index in range(len(variants))]
        for (variant, run), if_won in zip(variants.items(), won, strict=True):
            self.outcomes[name].append(seeds := self._seeds(name, variant, run, needed, choices, if_won))
            yield from _distinct(seeds)
            yield from (transfer for planned in _distinct(seeds) for transfer in self._transfers(planned, run))
            if isinstance(run, Run) and (control := run.control()):
                yield from self._seeds(f"{name}-shuffled", variant, control, needed, if_won, if_won)

    def _transfers(self, planned: PlannedRun, run: AnyRun) -> Iterator[PlannedRun]:
        """Yield the run's scores on the tasks of `also_test`. A prompted run has none: its model is unchanged."""
        split, when = self.pipeline.evaluate_on, planned.eval.when
        for task in () if isinstance(run, PromptRun) else self.pipeline.tasks[self.label.task].also_test or ():
            label = planned.label.model_copy(update={"task": task, "trained_on": self.label.task})
            if isinstance(run, Run):
                stage = self.builder.evaluate(label, planned.train, split, when)
            else:
                stage = self.builder.compete(label, run, split, when)
            yield planned.model_copy(update={"label": label, "role": "transfer", "eval": stage})

    def _competitor(self, label: Label, run: Competitor, scores_if: Winners, is_candidate: bool) -> PlannedRun:
        split: Split = "validation" if is_candidate else self.pipeline.evaluate_on
        stage = self.builder.compete(label, run, split, Conditions(choices=scores_if))
        role: Role = "candidate" if is_candidate else "imported" if isinstance(run, ImportRun) else "ranked"
        label = label.model_copy(update={"seed": stage.label.seed})
        return PlannedRun(label=label, method=run.method, role=role, eval=stage)

    def _seeds(
        self,
        name: str,
        variant: str | None,
        run: AnyRun,
        needed: dict[str, SeedRuns],
        trains_if: Winners,
        scores_if: Winners,
        is_candidate: bool = False,
    ) -> SeedRuns:
        """Build one variant of a run for every seed, each on the same seed of its parent and its teacher."""
        planned_runs = []
        for index, seed in enumerate(self.pipeline.seeds):
            label = self.label.model_copy(update={"run": name, "seed": seed, "variant": variant})
            if isinstance(run, Competitor):
                planned_runs.append(self._competitor(label, run, scores_if, is_candidate))
                continue
            earlier = {key: seeds[index] for key, seeds in needed.items()}
            inherited = [planned.eval.when for planned in earlier.values()]
            proofs = tuple(dict.fromkeys(proof for when in inherited for proof in when.proofs))
            gates = tuple(dict.fromkeys(gate for when in inherited for gate in when.gates))
            parent, teacher = (earlier[key].train if key in earlier else None for key in ("start_from", "teacher"))
            when = Conditions(proofs=proofs, choices=trains_if, gates=gates)
            before: GateStage | TeachStage | None = None
            stages: dict[str, Stage | None] = {"parent": parent, "teacher": teacher}
            if run.gate_settings():
                before = self.builder.gate(label, run, parent, when)
                when = when.model_copy(update={"gates": (*gates, before.folder)})
            elif run.demonstration_settings():
                before = self.builder.demonstrations(label, run, teacher, when)
                stages = {"parent": parent, "demonstrations": before}
            given = {role: stage for role, stage in stages.items() if stage}
            train = self.builder.train(label, run, given, when, self._teacher_and_student_scores(name, run, earlier))
            prove = self.builder.prove(train)
            when = Conditions(proofs=(*proofs, (train.folder, prove.folder)), choices=scores_if, gates=when.gates)
            split: Split = "validation" if is_candidate else self.pipeline.evaluate_on
            planned_runs.append(
                PlannedRun(
                    label=label,
                    method=run.method,
                    role="candidate" if is_candidate else "control" if run.is_control else "ranked",
                    parent=earlier["start_from"].label.run if parent else None,
                    before=before,
                    train=train,
                    prove=prove,
                    eval=self.builder.evaluate(label, train, split, when),
                )
            )
        return planned_runs
