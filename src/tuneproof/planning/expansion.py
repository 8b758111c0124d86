"""Expands the runs of one model on one task into stages, for planner.py: each run for each seed, after any tuning."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

from tuneproof.config.competitors import ImportRun, PromptRun
from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import BASE, AnyRun
from tuneproof.methods.spec import Run
from tuneproof.planning.plan import PlannedRace, PlannedRun, Role
from tuneproof.planning.racing import Racing
from tuneproof.planning.recipe_parts import lora_of
from tuneproof.planning.seeding import Seeder
from tuneproof.stages.conditions import ALWAYS, Conditions
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import ChooseRecipe
from tuneproof.stages.stage import AnyStage, EvalStage, TrainStage
from tuneproof.tuning.sweeps import tuning_seed

SeedRuns = dict[int, PlannedRun]
"""The runs of one recipe, by seed."""
LikelyWinner = Callable[[ChooseRecipe, list[Label]], int]
"""Names the candidate that stands in for the winner of an open sweep. It is told each one's label in a manifest."""


class Expansion:
    """The stages of one model on one task, by the decisions that have been made so far.

    What follows an open decision is expanded too, as if the gate had passed or a stand-in had won the sweep or the
    race. That is only an estimate, so that it can be shown and checked before anything trains.
    """

    def __init__(
        self, seeder: Seeder, variants: Variants, label: Label, likely_winner: LikelyWinner, racing: Racing | None
    ) -> None:
        self._seeder, self._builder, self._pipeline = seeder, seeder.builder, seeder.builder.pipeline
        self._variants, self._label, self._likely_winner, self._racing = variants, label, likely_winner, racing
        # `Plan` explains these four.
        self.sequence: list[AnyStage | PlannedRun] = [*racing.sequence] if racing else []
        self.open_decisions = seeder.open_decisions
        self.alternatives: list[AnyStage] = [*racing.alternatives] if racing else []
        self.race: PlannedRace | None = racing.planned if racing else None
        self.at_the_end = racing.when_over if racing else ALWAYS
        """The conditions of every score on the test split."""
        self._runs: dict[str, SeedRuns] = {}
        """Each run that is expanded already. Of a sweep, its winner."""
        self._first_trainings: dict[str, list[TrainStage]] = {}
        """For each run, the trainings in which its adapter may have begun."""
        self._outside_teachers: dict[str, EvalStage] = {}
        """For each run with a teacher from outside the pipeline, that teacher's evaluation."""

        pipeline, base = self._pipeline, label.replace(run=BASE)
        self._base = self._builder.evaluate(base, None, pipeline.evaluate_on, self.at_the_end)
        self.sequence.append(PlannedRun(label=base, method=BASE, eval=self._base))
        for name in pipeline.runs_on(label.task):
            run = next(iter(variants[name].values()))
            if isinstance(run, ImportRun) and not self._builder.importer.is_listed(label.replace(run=name), run):
                continue
            self._add_outside_teacher(name)
            self._add_run(name)

    def has_new_decisions(self) -> bool:
        return any(stage.state() != "todo" for stage in self.open_decisions)

    def _add_run(self, name: str) -> None:
        """Add a run with its scores on other tasks and its control. Of a sweep, only the winner gets those."""
        if self._racing and (rejected := self._racing.rejected.get(name)):
            self._runs[name], self._first_trainings[name] = {-1: rejected}, []
            self.sequence.append(rejected)
            return
        if self._racing and name in self._racing.winners:
            (variant, run), chosen, when = self._racing.winners[name], self.at_the_end, self.at_the_end
        elif None in self._variants[name]:
            variant, run, chosen, when = None, self._variants[name][None], self.at_the_end, self.at_the_end
        else:
            variant, chosen = self._add_sweep(name)
            run = self._variants[name][variant]
            # With one seed, the winner's training is that of its candidate, which does not wait for the choice.
            when = chosen if len(self._pipeline.seeds_of(run)) > 1 else ALWAYS
        label = self._label.replace(run=name, variant=variant)
        self._runs[name] = seeds = self._seeds(label, run, self._earlier(name), when, scores_if=chosen)
        self._check_adapter(name, seeds)
        self.sequence += _distinct(seeds)
        self.sequence += [transfer for planned in _distinct(seeds) for transfer in self._seeder.transfers(planned, run)]
        if isinstance(run, Run) and (control := run.control()):
            shuffled = label.replace(run=f"{name}-shuffled")
            self.sequence += self._seeds(shuffled, control, self._earlier(name), chosen).values()

    def _add_sweep(self, name: str) -> tuple[str | None, Conditions]:
        """Add the candidates and the choice among them. Return the winner, and the conditions of what follows it.

        The candidates build on the first seed of the parent and the teacher, so that those train for no further seed.
        """
        label, variants = self._label.replace(run=name), self._variants[name]
        seeds = self._pipeline.seeds_of(self._pipeline.runs[name])
        first_seeds = _on_seed(self._earlier(name), seeds[0])
        tuned = label.replace(seed=tuning_seed(seeds))
        candidates = [
            self._seed(tuned.replace(variant=variant), run, "candidate", first_seeds)
            for variant, run in variants.items()
        ]
        self._first_trainings[name] = [candidate.train for candidate in candidates if candidate.train]
        choice = self._builder.choose(label, candidates, Conditions(sweeps=candidates[0].eval.when.sweeps))
        self.sequence += [*candidates, choice]

        when = Conditions(sweeps=(choice.folder,))
        if self._seeder.note_if_open(choice):
            prompts = [(variant, run) for variant, run in variants.items() if isinstance(run, PromptRun)]
            for variant, run in prompts:
                as_the_winner = self._seeds(label.replace(variant=variant), run, {}, when)
                self.alternatives += [each.eval for each in as_the_winner.values()]
            published = label.replace(model=self._builder.resolver.public_names(self._pipeline.model)[str(label.model)])
            winner = self._likely_winner(choice.recipe, [published.replace(variant=variant) for variant in variants])
        else:
            receipt = choice.receipt()
            # Without a winner, what follows is blocked, and is listed so under the first candidate's name.
            winner = (receipt.chosen or 0) if receipt else 0
        return list(variants)[winner], when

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
        elif train := _first(seeds).train:
            self._first_trainings.setdefault(name, [train])

    def _seeds(
        self,
        label: Label,
        run: AnyRun,
        earlier: dict[str, SeedRuns],
        when: Conditions = ALWAYS,
        scores_if: Conditions = ALWAYS,
    ) -> SeedRuns:
        """Build a run for every seed, each on the same seed of its parent and its teacher."""
        return {
            seed: self._seed(label.replace(seed=seed), run, _role(run), _on_seed(earlier, seed), when, scores_if)
            for seed in self._pipeline.seeds_of(run)
        }

    def _seed(
        self,
        label: Label,
        run: AnyRun,
        role: Role,
        earlier: dict[str, PlannedRun],
        when: Conditions = ALWAYS,
        scores_if: Conditions = ALWAYS,
    ) -> PlannedRun:
        compared = self._teacher_and_student_scores(label, run, earlier) if isinstance(run, Run) else ()
        return self._seeder.seed(label, run, role, earlier, when, scores_if, compared)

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
            stage = self._builder.evaluate(label, None, self._pipeline.evaluate_on, self.at_the_end, teacher)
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


def _on_seed(earlier: dict[str, SeedRuns], seed: int) -> dict[str, PlannedRun]:
    """A run that a race has rejected, or a prompt without shots, stands for all seeds with one."""
    return {key: runs.get(seed) or _first(runs) for key, runs in earlier.items()}


def _first(seeds: SeedRuns) -> PlannedRun:
    return next(iter(seeds.values()))


def _distinct(seeds: SeedRuns) -> list[PlannedRun]:
    """A run that no seed changes is scored and listed only once."""
    return list({planned.label: planned for planned in seeds.values()}.values())
