"""Checks that a stage's folder still holds what its receipt says."""

import json
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.recipe.stage import RECEIPT, RECIPE, read_receipt
from tuneproof.storage import altered_files, digest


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
