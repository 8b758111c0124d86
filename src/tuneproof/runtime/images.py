"""Decides whether a stage runs in an image, and in which. It builds nothing."""

import os
import shutil
from pathlib import Path

from tuneproof.runtime import locks
from tuneproof.shipped import shipped
from tuneproof.stages.job import Image
from tuneproof.storage import digest, file_digest

BASE_VARIABLE = "TUNEPROOF_BASE_IMAGE"


def has_apptainer() -> bool:
    return bool(shutil.which("apptainer") or shutil.which("singularity"))


def containerfile(lock: str) -> Path:
    return shipped(f"containers/{lock.removesuffix('-cuda')}.Containerfile")


def own_image(lock: str) -> Image:
    """The one that is built from a lock."""
    files = [
        containerfile(lock),
        *map(shipped, ["containers/install.sh", "envs/worker.in", f"envs/{lock}.in", f"envs/{lock}.lock"]),
    ]
    definition = digest([os.environ.get(BASE_VARIABLE), *map(file_digest, files)])
    return Image(lock=lock, definition=definition, file=locks.root() / f"{lock}-{definition[:12]}.sif")


def failure_mark(image: Image) -> Path:
    """While it is there, "auto" does not try that image again."""
    return image.file.with_suffix(".failed")
