"""A stage is a recipe in a folder. Its receipt, written last, says that it is finished."""

from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import Field

from tuneproof.recipe.recipes import AnyRecipe, Split
from tuneproof.storage import Frozen, file_digest

State = Literal["todo", "done", "rejected", "blocked"]
R = TypeVar("R")

PREFIX = 16
"""Characters of a fingerprint in a file's name."""
RECIPE, RECEIPT = "recipe.json", "receipt.json"


class Label(Frozen):
    """What the pipeline file calls a stage. Names are no part of any fingerprint."""

    task: str
    model: str | None = None
    run: str | None = None
    seed: int | None = None
    split: Split | None = None

    def __str__(self) -> str:
        seed = "" if self.seed is None else f" seed {self.seed}"
        return f"{self.task}/{self.run or self.split}{seed}"


class Receipt(Frozen):
    format: Literal[1] = 1
    fingerprint: str
    files: dict[str, str]
    """The digest of each file that the stage made."""
    subject: str | None = None
    """For a proof or an evaluation, the digest of the receipt of the training that it looked at."""
    rejected: bool = False
    seconds: float
    peak_memory_mb: int
    software: dict[str, str]


def read_receipt(folder: Path) -> Receipt | None:
    try:
        return Receipt.read(folder / RECEIPT)
    except (OSError, ValueError):
        return None


def receipt_digest(folder: Path) -> str | None:
    return file_digest(folder / RECEIPT) if (folder / RECEIPT).exists() else None


class Job(Frozen, Generic[R]):
    """All that a worker is told: the recipe, and where things are on this machine."""

    format: Literal[1] = 1
    recipe: R
    label: Label
    folder: Path
    worker: str
    """The module whose `run` does the work."""
    inputs: dict[str, Path] = Field(default_factory=dict)
    """Folders of the stages that it reads, by role."""
    files: dict[str, Path] = Field(default_factory=dict)
    """The user's files and the models' folders, by role."""
    gates: tuple[tuple[Path, Path], ...] = ()
    """Each training that it builds on, and the proof that must accept it."""
    save_every: int | None = None
    time_limit: float = 0.0

    def receipt(self) -> Receipt | None:
        return current_receipt(self.folder, self.inputs.get("subject"))

    def is_blocked(self) -> bool:
        return any((proof := current_receipt(prove, train)) and proof.rejected for train, prove in self.gates)

    def state(self) -> State:
        if self.is_blocked():
            return "blocked"
        receipt = self.receipt()
        return "todo" if receipt is None else "rejected" if receipt.rejected else "done"


Stage = Job[AnyRecipe]


def current_receipt(folder: Path, subject: Path | None) -> Receipt | None:
    """None also if the stage looked at a training that has since been removed or made again."""
    receipt = read_receipt(folder)
    return receipt if receipt and (subject is None or receipt.subject == receipt_digest(subject)) else None
