"""A pipeline, expanded into stages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from tuneproof.stages.job import Stage, State
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import Split
from tuneproof.storage import Frozen

Role = Literal["ranked", "control", "level", "candidate", "reference"]
"""A control trains on shuffled rewards; a level is chance or the majority answer; a candidate is part of a sweep;
a reference is a teacher from outside the pipeline."""


class PlannedRun(Frozen):
    """One score to be had. The untrained model and the levels have an evaluation only."""

    label: Label
    method: str
    role: Role = "ranked"
    parent: str | None = None
    """The run that it starts from."""
    before: Stage | None = None
    """Its gate, or the writing of its demonstrations."""
    train: Stage | None = None
    prove: Stage | None = None
    eval: Stage

    def stages(self) -> list[Stage]:
        return [stage for stage in (self.before, self.train, self.prove, self.eval) if stage]


class Plan(Frozen):
    name: str
    results: Path
    split: Split
    public_names: dict[str, str]
    weights: dict[str, float]
    price_per_hour: float | None
    sequence: list[Stage | PlannedRun]
    """In an order in which they can run."""

    @property
    def data(self) -> dict[Path, Stage]:
        return {stage.folder: stage for stage in self.stages() if stage.recipe.kind == "data"}

    @property
    def runs(self) -> list[PlannedRun]:
        return [one for one in self.sequence if isinstance(one, PlannedRun)]

    def stages(self) -> list[Stage]:
        return [stage for one in self.sequence for stage in (one.stages() if isinstance(one, PlannedRun) else [one])]

    def pending(self) -> list[Stage]:
        """What is left to do. Runs with one recipe share their stages, which run if any of them needs it."""
        wanted: dict[Path, list[Stage]] = {}
        for stage in self.stages():
            if stage.state() == "todo":
                wanted.setdefault(stage.folder, []).append(stage)
        return [_shared(stages) for stages in wanted.values()]

    def states(self) -> Iterator[tuple[Stage, State]]:
        """As users see them: a train stage shows its verdict, and what a sweep decided against is left out."""
        seen = set()
        for one in self.sequence:
            train, prove = (one.train, one.prove) if isinstance(one, PlannedRun) else (None, None)
            for stage in one.stages() if isinstance(one, PlannedRun) else [one]:
                if (stage.folder, stage.label) not in seen and not stage.when.has_lost():
                    seen.add((stage.folder, stage.label))
                    is_rejected = stage is train and prove is not None and prove.state() == "rejected"
                    yield stage, "rejected" if is_rejected else stage.state()


def _awaited(stage: Stage) -> set[object]:
    return {*stage.when.choices, *stage.when.gates}


def _shared(stages: list[Stage]) -> Stage:
    """Conditions that only add to another's are dropped, or the stage could wait for a sweep that waits for it."""
    easiest: list[Stage] = []
    for stage in sorted(stages, key=lambda stage: len(_awaited(stage))):
        if not any(_awaited(other) <= _awaited(stage) for other in easiest):
            easiest.append(stage)
    first, *others = easiest
    return first.model_copy(update={"or_when": [other.when for other in others]}) if others else first
