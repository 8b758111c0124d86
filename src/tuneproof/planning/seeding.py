"""Builds the stages of one seed of one run, for expansion.py and racing.py."""

from collections.abc import Mapping
from pathlib import Path

from tuneproof.config.competitors import Competitor, PromptRun
from tuneproof.config.pipeline import AnyRun
from tuneproof.methods.spec import Run
from tuneproof.planning.plan import PlannedRun, Role, Round
from tuneproof.planning.training_stages import TrainingBuilder
from tuneproof.stages.conditions import ALWAYS, Conditions
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import Split
from tuneproof.stages.stage import AnyStage, GateStage, TeachStage, TrainStage


class Seeder:
    def __init__(self, builder: TrainingBuilder) -> None:
        self.builder = builder
        self.open_decisions: list[AnyStage] = []
        """Those that were still to be made when their stages were built."""

    def note_if_open(self, decision: AnyStage) -> bool:
        if is_open := decision.state() == "todo":
            self.open_decisions.append(decision)
        return is_open

    def seed(
        self,
        label: Label,
        run: AnyRun,
        role: Role,
        earlier: Mapping[str, PlannedRun],
        when: Conditions = ALWAYS,
        scores_if: Conditions = ALWAYS,
        compared: tuple[Path, ...] = (),
    ) -> PlannedRun:
        """Build its evaluation and, if it trains, its rounds. `earlier` has its parent and its teacher, by their keys.

        `when` holds for all its stages, and `scores_if` only for its evaluation. `TrainStage` explains `compared`.
        """
        split: Split = "validation" if role == "candidate" else self.builder.pipeline.evaluate_on
        if isinstance(run, Competitor):
            stage = self.builder.compete(label, run, split, when & scores_if, is_candidate=role == "candidate")
            if role == "ranked" and self.builder.trained_elsewhere(label, run):
                role = "imported"
            label, prompted = label.replace(seed=stage.label.seed), run if isinstance(run, PromptRun) else None
            return PlannedRun(label=label, method=run.method, role=role, prompted=prompted, eval=stage)
        for planned in earlier.values():
            when &= planned.eval.when
        parent = earlier["start_from"].train if "start_from" in earlier else None
        asked = run.demonstration_settings()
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
            eval=self.builder.evaluate(label, last.train, split, when & scores_if),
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
        builder, asked = self.builder, run.demonstration_settings()
        before: GateStage | TeachStage | None = None
        if run.gate_settings():
            before = builder.gate(label, run, parent, when)
            self.note_if_open(before)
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

    def transfers(self, planned: PlannedRun, run: AnyRun) -> list[PlannedRun]:
        """Return the run's scores on the tasks of `also_test`. A prompted run has none: its model is unchanged."""
        split, when, transfers = self.builder.pipeline.evaluate_on, planned.eval.when, []
        for task in (
            () if isinstance(run, PromptRun) else self.builder.pipeline.tasks[planned.label.task].also_test or ()
        ):
            label = planned.label.replace(task=task, trained_on=planned.label.task)
            if isinstance(run, Run):
                stage = self.builder.evaluate(label, planned.train, split, when)
            else:
                stage = self.builder.compete(label, run, split, when)
            transfers.append(planned.replace(label=label, role="transfer", eval=stage))
        return transfers
