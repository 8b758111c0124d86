"""A pipeline, expanded into stages."""

from collections.abc import Iterator
from pathlib import Path

from tuneproof.recipe.recipes import Split
from tuneproof.recipe.stage import Label, Stage, State
from tuneproof.storage import Frozen


class Target(Frozen):
    """One model x task x run x seed. The untrained model has an evaluation only."""

    label: Label
    method: str
    parent: str | None = None
    """The run that it starts from."""
    train: Stage | None = None
    prove: Stage | None = None
    eval: Stage

    def stages(self) -> list[Stage]:
        return [stage for stage in (self.train, self.prove, self.eval) if stage]


class Plan(Frozen):
    name: str
    results: Path
    split: Split
    public_names: dict[str, str]
    """What published files call each model: never a path."""
    data: list[Stage]
    targets: list[Target]

    def stages(self) -> list[Stage]:
        """In an order in which they can run."""
        return [*self.data, *(stage for target in self.targets for stage in target.stages())]

    def pending(self) -> list[Stage]:
        """What is left to do. Two runs with one recipe share their stages."""
        unique: dict[Path, Stage] = {}
        for stage in self.stages():
            if stage.state() == "todo":
                unique.setdefault(stage.folder, stage)
        return list(unique.values())

    def states(self) -> Iterator[tuple[Stage, State]]:
        """As users see them: a train stage shows its verdict."""
        yield from ((stage, stage.state()) for stage in self.data)
        for target in self.targets:
            is_rejected = target.prove is not None and target.prove.state() == "rejected"
            for stage in target.stages():
                yield stage, "rejected" if is_rejected and stage is target.train else stage.state()
