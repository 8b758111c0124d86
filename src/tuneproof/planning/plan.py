"""A plan is a pipeline expanded into stages. The workflow runs it, and `plan` and `status` show it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field

from tuneproof.stages.conditions import Conditions
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import Split
from tuneproof.stages.stage import (
    AnyStage,
    BaselineStage,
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


class PlannedRun(Frozen):
    """This is one score to be had: a run with one seed. The untrained model and baselines have only an evaluation."""

    label: Label
    method: str
    role: Role = "ranked"
    parent: str | None = None
    """It starts from the run of this name."""
    before: GateStage | TeachStage | None = None
    """This is its gate, or the stage in which a teacher writes its demonstrations."""
    train: TrainStage | None = None
    prove: ProveStage | None = None
    eval: EvalStage | BaselineStage

    def stages(self) -> list[AnyStage]:
        return [stage for stage in (self.before, self.train, self.prove, self.eval) if stage]


class Plan(Frozen):
    file: Path
    name: str
    results: Path
    split: Split
    public_names: dict[str, str]
    weights: dict[str, float]
    price_per_hour: float | None
    sequence: list[AnyStage | PlannedRun]
    """These are in an order in which they can run."""
    guesses: Conditions
    """Some runs are planned only for the case that these candidates win their sweeps."""
    given_keys: dict[str, set[str]] = Field(default_factory=dict)
    """The keys that each task sets. A default that does not suit the data is refused, and a choice is not."""
    work_seconds: dict[Path, int] = Field(default_factory=dict)
    """For a plan that is about to run, this estimates the pending stages whose time can be told, without start-up."""

    def is_outdated(self) -> bool:
        """Return whether a sweep has since been won by another candidate than the one that was guessed."""
        return not self.guesses.is_expected()

    @property
    def data(self) -> dict[Path, DataStage]:
        return {stage.folder: stage for stage in self.stages() if isinstance(stage, DataStage)}

    @property
    def runs(self) -> list[PlannedRun]:
        return [part for part in self.sequence if isinstance(part, PlannedRun)]

    def stages(self) -> list[AnyStage]:
        return [stage for part in self.sequence for stage in stages_of(part)]

    def pending(self) -> list[AnyStage]:
        """Return what is left to do. Runs with one recipe share their stages, which run if any of them needs it."""
        wanted: dict[Path, list[AnyStage]] = {}
        for stage in self.stages():
            if stage.state() == "todo":
                wanted.setdefault(stage.folder, []).append(stage)
        return [_shared(stages) for stages in wanted.values()]

    def states(self) -> Iterator[tuple[AnyStage, State]]:
        """Yield the stages as users see them: a training shows its verdict, and what follows a sweep shows once."""
        seen = set()
        for part in self.sequence:
            train, prove = (part.train, part.prove) if isinstance(part, PlannedRun) else (None, None)
            for stage in stages_of(part):
                if (stage.folder, stage.label) not in seen and stage.when.is_expected():
                    seen.add((stage.folder, stage.label))
                    is_rejected = stage is train and prove is not None and prove.state() == "rejected"
                    yield stage, "rejected" if is_rejected else stage.state()


def stages_of(part: AnyStage | PlannedRun) -> list[AnyStage]:
    return part.stages() if isinstance(part, PlannedRun) else [part]


def _awaited(stage: AnyStage) -> set[object]:
    return {*stage.when.choices, *stage.when.gates}


def _shared(stages: list[AnyStage]) -> AnyStage:
    """Join the uses of one stage. Conditions that only add to another's are dropped, or it could wait forever."""
    easiest: list[AnyStage] = []
    for stage in sorted(stages, key=lambda stage: len(_awaited(stage))):
        if not any(_awaited(other) <= _awaited(stage) for other in easiest):
            easiest.append(stage)
    first, *others = easiest
    return first.model_copy(update={"or_when": [other.when for other in others]}) if others else first
