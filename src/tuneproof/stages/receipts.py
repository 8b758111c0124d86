"""A stage is a recipe in a folder. Its receipt, written last, says that it is finished."""

import json
from pathlib import Path
from typing import Literal

from tuneproof.errors import InputError
from tuneproof.stages.recipes import Split
from tuneproof.storage import Frozen, altered_files, digest, file_digest

PREFIX = 16
"""Characters of a fingerprint in a file's name."""
RECIPE, RECEIPT = "recipe.json", "receipt.json"
GATE_OPEN = 0


class Label(Frozen):
    """What the pipeline file calls a stage. Names are no part of any fingerprint."""

    task: str
    model: str | None = None
    run: str | None = None
    seed: int | None = None
    split: Split | None = None
    variant: str | None = None
    """In a sweep, the values that it has."""

    def __str__(self) -> str:
        seed = "" if self.seed is None else f" seed {self.seed}"
        variant = f" ({self.variant})" if self.variant else ""
        split = " on validation" if self.run and self.split == "validation" else ""
        return f"{self.task}/{self.run or self.split}{variant}{seed}{split}"


class Cost(Frozen):
    seconds: float
    threads: int | None
    peak_memory_mb: int
    """On the GPU if one was used, otherwise of the process."""
    software: dict[str, str]
    """Versions in full, with local labels such as `+cpu`."""
    environment: str | None = None
    """The image's digest, or that it was a virtual environment."""


class Receipt(Frozen):
    format: Literal[1] = 1
    fingerprint: str
    files: dict[str, str]
    """The digest of each file that the stage made."""
    subject: str | None = None
    """For a proof or an evaluation, the digest of the receipt of the training that it looked at."""
    rejected: bool = False
    subject_was_damaged: bool = False
    """The rejection stands only until the training's files are restored."""
    chosen: int | None = None
    """For a sweep, the candidate that won. For a gate, OPEN or None."""
    cost: Cost


def read_receipt(folder: Path) -> Receipt | None:
    try:
        return Receipt.read(folder / RECEIPT)
    except (OSError, ValueError):
        return None


def receipt_digest(folder: Path) -> str | None:
    return file_digest(folder / RECEIPT) if (folder / RECEIPT).exists() else None


def current_receipt(folder: Path, subject: Path | None) -> Receipt | None:
    """None also if the stage looked at a training that has since been removed, made again or restored."""
    receipt = read_receipt(folder)
    if receipt is None or subject is None:
        return receipt
    if receipt.subject != receipt_digest(subject):
        return None
    if receipt.subject_was_damaged and (own := read_receipt(subject)) and not altered_files(subject, own.files):
        return None
    return receipt


def altered(folder: Path) -> list[str]:
    """The names of the files that have changed since the stage finished."""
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
