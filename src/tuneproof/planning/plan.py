"""A plan is a pipeline expanded into stages. The workflow runs it, and `plan` and `status` show it."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tuneproof.config.competitors import PromptRun
from tuneproof.stages.race import Race
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import Split
from tuneproof.stages.stage import (
    AnyStage,
    BaselineStage,
    ChooseStage,
    DataStage,
    EvalStage,
    GateStage,
    ProveStage,
    State,
    TeachStage,
    TrainStage,
)
from tuneproof.storage import Frozen

Role = Literal["ranked", "control", "level", "candidate", "reference", "imported", "transfer"]
"""A control trains on shuffled rewards; "level" is a baseline that guesses; a candidate is part of a sweep;
a reference is a teacher from outside the pipeline; an imported adapter was made elsewhere; and "transfer" is a run's
score on a task in `also_test`."""
AN_ESTIMATE = "estimated, as it follows an open decision"


class Round(Frozen):
    """One training with its proof. Only a run that teaches itself has more than one."""

    before: GateStage | TeachStage | None
    train: TrainStage
    prove: ProveStage


class PlannedRun(Frozen):
    """One score to be had: a run with one seed. The untrained model and baselines have only an evaluation."""

    label: Label
    method: str
    role: Role = "ranked"
    parent: str | None = None
    """The name of the run that it starts from."""
    prompted: PromptRun | None = None
    """The table of a prompted run, for the runs that it teaches."""
    earlier_rounds: tuple[Round, ...] = ()
    """The next three fields are the last round's."""
    before: GateStage | TeachStage | None = None
    """Its gate, or the stage in which a teacher writes its demonstrations."""
    train: TrainStage | None = None
    prove: ProveStage | None = None
    eval: EvalStage | BaselineStage

    def rounds(self) -> list[Round]:
        if not (self.train and self.prove):
            return []
        return [*self.earlier_rounds, Round(before=self.before, train=self.train, prove=self.prove)]

    def stages(self) -> list[AnyStage]:
        trained = [stage for each in self.rounds() for stage in (each.before, each.train, each.prove) if stage]
        return [*trained, self.eval]

    def up_to_a_rejection(self, rejected: Container[Path]) -> "PlannedRun":
        """Return the run as if it ended with the first round whose proof is among the `rejected`."""
        for count, each in enumerate(self.earlier_rounds):
            if each.prove.folder in rejected:
                return self.replace(earlier_rounds=self.earlier_rounds[:count], **dict(each))
        return self


class Winner(Frozen):
    """What a race has chosen for a run, in terms of the pipeline file."""

    listed: str | None
    """The name of its values among those that the run lists."""
    values: dict[str, Any]
    seeds: list[int]


class PlannedRace(Frozen):
    """The race of one model on one task."""

    label: Label
    race: Race
    """As its latest decision left it."""
    winners: dict[str, Winner]
    least_budget: float | None
    """Until it has been timed, the estimate of the pipeline's budget at which each of its runs gets a fair try."""


class Plan(Frozen):
    """What follows a decision that is still open is in it too, but only as an estimate, and never becomes a job."""

    file: Path
    text: str = ""
    """The file's, as it was when it was planned."""
    folder: Path = Path()
    """What its paths are relative to."""
    name: str
    results: Path
    split: Split
    public_names: dict[str, str]
    weights: dict[str, float]
    margin: float
    budget: float | None = None
    """In seconds."""
    races: list[PlannedRace] = Field(default_factory=list)
    price_per_hour: float | None
    given_keys: dict[str, set[str]] = Field(default_factory=dict)
    """The keys that each task sets. A default that does not suit the data is refused, and a choice is not."""
    sequence: list[AnyStage | PlannedRun]
    """In an order in which they can run."""
    open_decisions: set[Path]
    """The sweeps, gates and rounds of races that were still to be decided when the plan was made."""
    alternatives: list[AnyStage]
    """Stages like those that an open decision may yet ask for. They are here only to be checked and prepared for."""

    @property
    def data(self) -> dict[Path, DataStage]:
        return {stage.folder: stage for stage in self.stages() if isinstance(stage, DataStage)}

    @property
    def runs(self) -> list[PlannedRun]:
        return [part for part in self.sequence if isinstance(part, PlannedRun)]

    def stages(self) -> list[AnyStage]:
        return [stage for part in self.sequence for stage in stages_of(part)]

    def is_estimate(self, stage: AnyStage) -> bool:
        """Return whether the stage follows an open decision, so that another may take its place, or none."""
        return not self.open_decisions.isdisjoint(stage.needs())

    def pending(self) -> list[AnyStage]:
        """Return all that may be left to do, estimates included."""
        return _once([stage for stage in self.stages() if self.is_estimate(stage) or stage.state() == "todo"])

    def to_prepare(self) -> list[AnyStage]:
        """Return what is pending, and every candidate of an open sweep: one that has finished may yet win."""
        pending = self.pending()
        awaited = {folder for stage in pending if isinstance(stage, ChooseStage) for folder in stage.needs()}
        candidates = [stage for run in self.runs if run.eval.folder in awaited for stage in run.stages()]
        return _once([*pending, *candidates, *self.alternatives]) if pending else []

    def due(self) -> list[AnyStage]:
        """Return what is left to do up to the open decisions, those included."""
        return _once([stage for stage in self.stages() if not self.is_estimate(stage) and stage.state() == "todo"])

    def states(self) -> Iterator[tuple[AnyStage, State]]:
        """Yield the stages as users see them: a training shows its verdict, and a sweep's winner shows once."""
        seen = set()
        for part in self.sequence:
            proofs = {each.train.folder: each.prove for each in part.rounds()} if isinstance(part, PlannedRun) else {}
            for stage in stages_of(part):
                if (stage.folder, stage.label) not in seen:
                    seen.add((stage.folder, stage.label))
                    is_rejected = stage.folder in proofs and proofs[stage.folder].state() == "rejected"
                    yield stage, "rejected" if is_rejected else stage.state()

    def shown_model(self, stage: AnyStage) -> str | None:
        """Return the name of the stage's model, if the pipeline has several."""
        return self.public_names.get(str(stage.label.model)) if len(self.public_names) > 1 else None

    def title(self, stage: AnyStage) -> str:
        return stage.replace(shown_model=self.shown_model(stage)).title


def stages_of(part: AnyStage | PlannedRun) -> list[AnyStage]:
    return part.stages() if isinstance(part, PlannedRun) else [part]


def _once(stages: list[AnyStage]) -> list[AnyStage]:
    """Keep the first use of each stage. Runs with one recipe share their stages."""
    first: dict[Path, AnyStage] = {}
    for stage in stages:
        first.setdefault(stage.folder, stage)
    return list(first.values())
