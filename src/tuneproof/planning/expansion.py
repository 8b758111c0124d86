"""Expands a pipeline file into a plan: model x task x run x swept values x seed. It reads files, and writes none."""

from collections.abc import Iterator
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path

from tuneproof.config.loading import load_pipeline, pipeline_file
from tuneproof.config.pipeline import BASE, Pipeline, Site
from tuneproof.errors import InputError
from tuneproof.methods.spec import Run
from tuneproof.planning.building import Builder
from tuneproof.planning.plan import Plan, PlannedRun
from tuneproof.planning.resolver import Resolver
from tuneproof.stages.job import Conditions, Stage
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import Split
from tuneproof.stages.store import STAGES, Store

SeedRuns = list[PlannedRun]
"""These are the runs of one recipe, in the order of the pipeline's seeds."""
Winners = tuple[tuple[Path, int], ...]
"""Each pair is the stage that decides a sweep, and the candidate that must win it."""


def expand(file: Path, results: Path, site: Site | None = None) -> Plan:
    pipeline, variants = load_pipeline(file := pipeline_file(file))
    if site and site.demands_images:
        if pipeline.container == "none":
            raise InputError(f'{file}: container: it is "none", but the profile demands an image. Change one of them.')
        pipeline = pipeline.model_copy(update={"container": "apptainer"})
    if site and pipeline.device == "auto":
        pipeline = pipeline.model_copy(update={"device": site.device})
    return expand_loaded(file, pipeline, variants, results)


def expand_loaded(file: Path, pipeline: Pipeline, variants: dict[str, dict[str | None, Run]], results: Path) -> Plan:
    resolver = Resolver(file)
    name = pipeline.name or resolver.folder.name
    if not name or name == STAGES or name.startswith(".") or any(character in name for character in "/\\\0"):
        raise resolver.error("name", f"{name!r} cannot name a folder of results. Set another `name`.")
    builder = Builder(pipeline, resolver, Store(results.resolve()))
    sequence: list[Stage | PlannedRun] = [stage for splits in builder.splits.values() for stage in splits.values()]
    for task_name, task in pipeline.tasks.items():
        if task.baseline:
            label = Label(task=task_name, run=task.baseline)
            sequence.append(PlannedRun(label=label, method=task.baseline, role="level", eval=builder.baseline(label)))
    for model, task_name in product(pipeline.model, pipeline.tasks):
        sequence += _RunExpander(builder, variants, Label(model=model, task=task_name)).expand()
    return Plan(
        name=name,
        results=results.resolve(),
        split=pipeline.evaluate_on,
        public_names=resolver.public_names(pipeline.model),
        weights={task_name: task.weight for task_name, task in pipeline.tasks.items()},
        price_per_hour=pipeline.price_per_hour,
        sequence=sequence,
    )


class _RunExpander:
    """Expands the runs of one model on one task.

    A sweep's winner is not known when planning. So whatever follows a sweep is planned for every candidate, on the
    condition that it wins, and the stages of the others never run.
    """

    def __init__(self, builder: Builder, variants: dict[str, dict[str | None, Run]], label: Label) -> None:
        self.builder, self.pipeline, self.variants, self.label = builder, builder.pipeline, variants, label
        self.outcomes: dict[str, list[SeedRuns]] = {}
        """For each run, this holds one alternative for each way in which the sweeps up to it can end."""
        self.references: dict[str, Stage] = {}
        """For each run with a teacher from outside the pipeline, this holds that teacher's evaluation."""

    def expand(self) -> Iterator[Stage | PlannedRun]:
        pipeline, label = self.pipeline, self.label.model_copy(update={"run": BASE})
        self.base = self.builder.evaluate(label, None, pipeline.evaluate_on, Conditions())
        yield PlannedRun(label=label, method=BASE, eval=self.base)
        for name in TopologicalSorter({run: pipeline.needs(run).values() for run in pipeline.runs}).static_order():
            if label.task not in pipeline.tasks_of(name):
                continue
            yield from self._reference(name)
            needs, self.outcomes[name] = pipeline.needs(name), []
            for combination in product(*(self.outcomes[needed] for needed in needs.values())):
                choices = dict.fromkeys(choice for seeds in combination for choice in seeds[0].eval.when.choices)
                if len(dict(choices.keys())) == len(choices):  # Parent and teacher agree on every sweep's winner.
                    yield from self._run(name, dict(zip(needs, combination, strict=True)), tuple(choices))

    def _reference(self, name: str) -> Iterator[PlannedRun]:
        """Yield the evaluation of a run's teacher from outside the pipeline, once for each distinct teacher."""
        run = self.pipeline.runs[name]
        teacher = self.builder.teacher(self.label.model_copy(update={"run": name}), run)
        if not (teacher and teacher.name and getattr(run, "score_teacher", False)):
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

    def _run(self, name: str, needed: dict[str, SeedRuns], choices: Winners) -> Iterator[Stage | PlannedRun]:
        """Yield one run. A sweep first yields its candidates and the choice, and then each candidate as the winner."""
        variants, won = self.variants[name], [choices]
        if None not in variants:
            candidates = [
                self._seeds(name, variant, run, needed, choices, choices, is_candidate=True)
                for variant, run in variants.items()
            ]
            label = self.label.model_copy(update={"run": name})
            choice = self.builder.choose(label, candidates, Conditions(choices=choices))
            yield from (planned for seeds in candidates for planned in seeds)
            yield choice
            won = [(*choices, (choice.folder, index)) for index in range(len(variants))]
        for (variant, run), if_won in zip(variants.items(), won, strict=True):
            self.outcomes[name].append(seeds := self._seeds(name, variant, run, needed, choices, if_won))
            yield from seeds
            if control := run.control():
                yield from self._seeds(f"{name}-shuffled", variant, control, needed, if_won, if_won)

    def _seeds(
        self,
        name: str,
        variant: str | None,
        run: Run,
        needed: dict[str, SeedRuns],
        trains_if: Winners,
        scores_if: Winners,
        is_candidate: bool = False,
    ) -> SeedRuns:
        """Build one variant of a run for every seed, each on the same seed of its parent and its teacher."""
        planned_runs = []
        for index, seed in enumerate(self.pipeline.seeds):
            label = self.label.model_copy(update={"run": name, "seed": seed, "variant": variant})
            earlier = {key: seeds[index] for key, seeds in needed.items()}
            inherited = [planned.eval.when for planned in earlier.values()]
            proofs = tuple(dict.fromkeys(proof for when in inherited for proof in when.proofs))
            gates = tuple(dict.fromkeys(gate for when in inherited for gate in when.gates))
            parent, teacher = (earlier[key].train if key in earlier else None for key in ("start_from", "teacher"))
            when, before = Conditions(proofs=proofs, choices=trains_if, gates=gates), None
            stages = {"parent": parent, "teacher": teacher}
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
