"""Expands the runs of one model on one task into stages, for planner.py: each run for each seed, after any sweep."""

from collections.abc import Callable
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path

from tuneproof.config.competitors import Competitor, ImportRun, PromptRun
from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import BASE, AnyRun
from tuneproof.methods.spec import Run
from tuneproof.planning.building import Builder
from tuneproof.planning.plan import PlannedRun, Role, Round
from tuneproof.planning.recipe_parts import lora_of
from tuneproof.stages.conditions import Conditions
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import ChooseRecipe, Split
from tuneproof.stages.stage import AnyStage, EvalStage, GateStage, TeachStage, TrainStage
from tuneproof.tuning.sweeps import tuning_seed

SeedRuns = list[PlannedRun]
"""The runs of one recipe, in the order of the pipeline's seeds."""
LikelyWinner = Callable[[ChooseRecipe], int]
"""Names the candidate that stands in for the winner of a sweep that is still open."""
ALWAYS = Conditions()


class Expansion:
    """The stages of one model on one task, by the decisions that have been made so far.

    What follows an open decision is expanded too, as if the gate had passed or a stand-in had won the sweep. That is
    only an estimate, so that it can be shown and checked before anything trains.
    """

    def __init__(self, builder: Builder, variants: Variants, label: Label, likely_winner: LikelyWinner) -> None:
        self._builder, self._pipeline, self._variants, self._label = builder, builder.pipeline, variants, label
        self._likely_winner = likely_winner
        # `Plan` explains these three.
        self.sequence: list[AnyStage | PlannedRun] = []
        self.open_decisions: list[AnyStage] = []
        self.alternatives: list[AnyStage] = []
        self._runs: dict[str, SeedRuns] = {}
        """Each run that is expanded already. Of a sweep, its winner."""
        self._first_trainings: dict[str, list[TrainStage]] = {}
        """For each run, the trainings in which its adapter may have begun."""
        self._outside_teachers: dict[str, EvalStage] = {}
        """For each run with a teacher from outside the pipeline, that teacher's evaluation."""

        pipeline, base = self._pipeline, label.replace(run=BASE)
        self._base = builder.evaluate(base, None, pipeline.evaluate_on, ALWAYS)
        self.sequence.append(PlannedRun(label=base, method=BASE, eval=self._base))
        for name in TopologicalSorter({run: pipeline.needs(run).values() for run in pipeline.runs}).static_order():
            if label.task in pipeline.tasks_of(name):
                self._add_outside_teacher(name)
                self._add_run(name)

    def has_new_decisions(self) -> bool:
        return any(stage.state() != "todo" for stage in self.open_decisions)

    def _add_run(self, name: str) -> None:
        """Add a run with its scores on other tasks and its control. Of a sweep, only the winner gets those."""
        variant, chosen = (None, ALWAYS) if None in self._variants[name] else self._add_sweep(name)
        label, run = self._label.replace(run=name, variant=variant), self._variants[name][variant]
        # With one seed, the winner's training is that of its candidate, which does not wait for the choice.
        when = chosen if len(self._pipeline.seeds) > 1 else ALWAYS
        self._runs[name] = seeds = self._seeds(label, run, self._earlier(name), when, scores_if=chosen)
        self._check_adapter(name, seeds)
        self.sequence += _distinct(seeds)
        self.sequence += [transfer for planned in _distinct(seeds) for transfer in self._transfers(planned, run)]
        if isinstance(run, Run) and (control := run.control()):
            self.sequence += self._seeds(label.replace(run=f"{name}-shuffled"), control, self._earlier(name), chosen)

    def _add_sweep(self, name: str) -> tuple[str | None, Conditions]:
        """Add the candidates and the choice among them. Return the winner, and the conditions of what follows it.

        The candidates build on the first seed of the parent and the teacher, so that those train for no further seed.
        """
        label, variants = self._label.replace(run=name), self._variants[name]
        first_seeds = {key: runs[0] for key, runs in self._earlier(name).items()}
        tuned = label.replace(seed=tuning_seed(self._pipeline.seeds))
        candidates = [
            self._seed(tuned.replace(variant=variant), run, "candidate", first_seeds, ALWAYS, ALWAYS)
            for variant, run in variants.items()
        ]
        self._first_trainings[name] = [candidate.train for candidate in candidates if candidate.train]
        choice = self._builder.choose(label, candidates, Conditions(sweeps=candidates[0].eval.when.sweeps))
        self.sequence += [*candidates, choice]

        when = Conditions(sweeps=(choice.folder,))
        if self._note_if_open(choice):
            prompts = [(variant, run) for variant, run in variants.items() if isinstance(run, PromptRun)]
            for variant, run in prompts:
                self.alternatives += [each.eval for each in self._seeds(label.replace(variant=variant), run, {}, when)]
            winner = self._likely_winner(choice.recipe)
        else:
            receipt = choice.receipt()
            # Without a winner, what follows is blocked, and is listed so under the first candidate's name.
            winner = (receipt.chosen or 0) if receipt else 0
        return list(variants)[winner], when

    def _note_if_open(self, decision: AnyStage) -> bool:
        if is_open := decision.state() == "todo":
            self.open_decisions.append(decision)
        return is_open

    def _earlier(self, name: str) -> dict[str, SeedRuns]:
        """Return the run's parent and its teacher, by the keys that name them."""
        return {key: self._runs[needed] for key, needed in self._pipeline.needs(name).items()}

    def _check_adapter(self, name: str, seeds: SeedRuns) -> None:
        """Refuse now the `lora_rank` that would not suit a parent's adapter if some other candidate won."""
        if parent := self._pipeline.needs(name).get("start_from"):
            self._first_trainings[name] = self._first_trainings[parent]
            for run, training in product(self._variants[name].values(), self._first_trainings[name]):
                assert isinstance(run, Run)
                lora_of(run, f"runs.{name}", training, self._builder.resolver)
        elif seeds[0].train:
            self._first_trainings.setdefault(name, [seeds[0].train])

    def _seeds(
        self,
        label: Label,
        run: AnyRun,
        earlier: dict[str, SeedRuns],
        when: Conditions = ALWAYS,
        scores_if: Conditions = ALWAYS,
    ) -> SeedRuns:
        """Build a run for every seed, each on the same seed of its parent and its teacher.

        `when` holds for all its stages, and `scores_if` only for its evaluation.
        """
        seeds = []
        for index, seed in enumerate(self._pipeline.seeds):
            same_seed = {key: runs[index] for key, runs in earlier.items()}
            seeds.append(self._seed(label.replace(seed=seed), run, _role(run), same_seed, when, scores_if))
        return seeds

    def _seed(
        self,
        label: Label,
        run: AnyRun,
        role: Role,
        earlier: dict[str, PlannedRun],
        when: Conditions,
        scores_if: Conditions,
    ) -> PlannedRun:
        """Build one seed of a run: its evaluation and, if it trains, its rounds."""
        split: Split = "validation" if role == "candidate" else self._pipeline.evaluate_on
        if isinstance(run, Competitor):
            stage = self._builder.compete(label, run, split, when & scores_if)
            label, prompted = label.replace(seed=stage.label.seed), run if isinstance(run, PromptRun) else None
            return PlannedRun(label=label, method=run.method, role=role, prompted=prompted, eval=stage)
        for planned in earlier.values():
            when &= planned.eval.when
        parent = earlier["start_from"].train if "start_from" in earlier else None
        compared, asked = self._teacher_and_student_scores(label, run, earlier), run.demonstration_settings()
        count, rounds = max(1, asked.own_rounds) if asked else 1, list[Round]()
        for done in range(count):
            last = self._round(label, run, done, parent, earlier.get("teacher"), when, compared)
            if count > 1:
                last = last.replace(**{name: stage.replace(round=done + 1) for name, stage in last})
            rounds.append(last)
            parent, when = last.train, last.train.when & Conditions(proofs=((last.train.folder, last.prove.folder),))
        return PlannedRun(
            label=label,
            method=run.method,
            role=role,
            parent=earlier["start_from"].label.run if "start_from" in earlier else None,
            earlier_rounds=tuple(rounds[:-1]),
            before=last.before,
            train=last.train,
            prove=last.prove,
            eval=self._builder.evaluate(label, last.train, split, when & scores_if),
        )

    def _round(
        self,
        label: Label,
        run: Run,
        done: int,
        parent: TrainStage | None,
        teacher: PlannedRun | None,
        when: Conditions,
        compared: tuple[Path, ...],
    ) -> Round:
        """Build a training with its gate or demonstrations, and its proof. The run has `done` rounds before it."""
        builder, asked = self._builder, run.demonstration_settings()
        before: GateStage | TeachStage | None = None
        if run.gate_settings():
            before = builder.gate(label, run, parent, when)
            self._note_if_open(before)
            when &= Conditions(gates=(before.folder,))
        elif asked and asked.own_rounds:
            before = builder.own_demonstrations(label, run, done, parent, when)
            # Like a proof, and unlike a gate, this is no decision: what follows it is planned at once.
            when &= Conditions(gates=(before.folder,))
        elif asked:
            before = builder.demonstrations(label, run, teacher, when)
        written = before if isinstance(before, TeachStage) else None
        train = builder.train(label, run, parent, written or teacher, when, compared)
        return Round(before=before, train=train, prove=builder.prove(train))

    def _transfers(self, planned: PlannedRun, run: AnyRun) -> list[PlannedRun]:
        """Return the run's scores on the tasks of `also_test`. A prompted run has none: its model is unchanged."""
        split, when, transfers = self._pipeline.evaluate_on, planned.eval.when, []
        for task in () if isinstance(run, PromptRun) else self._pipeline.tasks[self._label.task].also_test or ():
            label = planned.label.replace(task=task, trained_on=self._label.task)
            if isinstance(run, Run):
                stage = self._builder.evaluate(label, planned.train, split, when)
            else:
                stage = self._builder.compete(label, run, split, when)
            transfers.append(planned.replace(label=label, role="transfer", eval=stage))
        return transfers

    def _add_outside_teacher(self, name: str) -> None:
        """Add the evaluation of a run's teacher from outside the pipeline, once for each distinct teacher."""
        if not isinstance(run := self._pipeline.runs[name], Run):
            return
        teacher = self._builder.teacher(self._label.replace(run=name), run)
        if not (teacher and teacher.name and run.scores_its_teacher):
            return
        known = {stage.label.run: stage for stage in self._outside_teachers.values()}
        for title in (f"teacher {teacher.name}", f"teacher of {name}"):
            label = self._label.replace(run=title)
            stage = self._builder.evaluate(label, None, self._pipeline.evaluate_on, ALWAYS, teacher)
            self._outside_teachers[name] = stage
            if title not in known:
                self.sequence.append(PlannedRun(label=label, method="teacher", role="reference", eval=stage))
            if known.get(title, stage).folder == stage.folder:
                return

    def _teacher_and_student_scores(self, label: Label, run: Run, earlier: dict[str, PlannedRun]) -> tuple[Path, ...]:
        teacher = earlier["teacher"].eval if "teacher" in earlier else self._outside_teachers.get(str(label.run))
        teacher = self._base if run.named_teacher in (BASE, self._label.model) else teacher
        student = earlier["start_from"].eval if "start_from" in earlier else self._base
        return (teacher.folder, student.folder) if teacher else ()


def _role(run: AnyRun) -> Role:
    if isinstance(run, ImportRun):
        return "imported"
    return "control" if isinstance(run, Run) and run.is_control else "ranked"


def _distinct(seeds: SeedRuns) -> SeedRuns:
    """A run that no seed changes is scored and listed only once."""
    return list({planned.label: planned for planned in seeds}.values())
