"""A stage's receipt, which its worker writes last, and the checks that its folder still holds what the receipt says."""

import json
from pathlib import Path
from typing import Literal

from tuneproof.errors import InputError
from tuneproof.stages.payments import Paid
from tuneproof.stages.recipes import Split
from tuneproof.storage import Frozen, added_later, altered_files, digest, file_digest

PREFIX = 16
"""A file's or folder's name holds this many characters of a fingerprint."""
RECIPE, RECEIPT = "recipe.json", "receipt.json"


class Label(Frozen):
    """A label is what the pipeline file calls a stage. Names are no part of any fingerprint."""

    task: str
    model: str | None = None
    run: str | None = None
    seed: int | None = None
    split: Split | None = None
    variant: str | None = None
    """In a sweep, this spells out the values that the run has."""
    trained_on: str | None = added_later(None)
    """The run belongs to this other task, which lists `task` in `also_test`."""

    def __str__(self) -> str:
        seed = "" if self.seed is None else f" seed {self.seed}"
        variant = f" ({self.variant})" if self.variant else ""
        split = " on validation" if self.run and self.split == "validation" else ""
        if self.trained_on:
            return f"{self.trained_on}/{self.run}{variant}{seed} on {self.task}"
        return f"{self.task}/{self.run or self.split}{variant}{seed}{split}"


class Cost(Frozen):
    seconds: float
    start_seconds: float = added_later(0.0)
    """If it was the first stage of its job, the job took this long to start."""
    threads: int | None
    peak_memory_mb: int
    """This is the GPU's memory if one was used, and otherwise the process's."""
    software: dict[str, str]
    """These are the versions in full, with local labels such as `+cpu`."""
    environment: str | None = None
    """This gives the image's digest, or says that it was a virtual environment."""
    ended: str | None = added_later(None)
    """The time in UTC, such as "2027-01-04T14:46:15Z"."""


class Receipt(Frozen):
    format: Literal[1] = 1
    fingerprint: str
    files: dict[str, str]
    """This holds the digest of each file that the stage made."""
    subject: str | None = None
    """A digest of the receipts that it looked at: a proof's or an evaluation's training, or a sweep's evaluations."""
    rejected: bool = False
    subject_was_damaged: bool = False
    """If set, the rejection stands only until the training's files are restored."""
    chosen: int | None = None
    """A decision's outcome: the candidate that won a sweep, or 0 if a gate passed. None if nothing may follow it."""
    cost: Cost
    paid: list[Paid] = added_later([])
    """What its servers charged for, in all its attempts."""


def read_receipt(folder: Path) -> Receipt | None:
    try:
        return Receipt.read(folder / RECEIPT)
    except (OSError, ValueError):
        return None


def receipt_digest(folder: Path) -> str | None:
    return file_digest(folder / RECEIPT) if (folder / RECEIPT).exists() else None


def current_receipt(folder: Path, subject: Path | None) -> Receipt | None:
    """Return the stage's receipt, unless the training that it looked at has been removed, made again or restored."""
    receipt = read_receipt(folder)
    if receipt is None or subject is None:
        return receipt
    is_restored = receipt.subject_was_damaged and not altered(subject)
    return None if is_restored or receipt.subject != receipt_digest(subject) else receipt


def altered(folder: Path) -> list[str]:
    """Return the names of the files that have changed since the stage finished."""
    if (receipt := read_receipt(folder)) is None:
        return [RECEIPT]
    if changed := altered_files(folder, receipt.files):
        return changed
    return [] if digest(json.loads((folder / RECIPE).read_bytes())) == receipt.fingerprint else [RECIPE]


def require_intact(folder: Path) -> None:
    if changed := altered(folder):
        raise InputError(
            f"{folder}: {', '.join(changed)} changed after the stage finished. "
            "Restore it, or remove this folder and run again."
        )
