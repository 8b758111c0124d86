"""Names the container image of each lock. Planning chooses among them, and runtime/images.py builds them."""

import os
import shutil
from pathlib import Path

from tuneproof.runtime import locks
from tuneproof.shipped import shipped
from tuneproof.stages.placement import Image
from tuneproof.storage import digest, text_digest

BASE_VARIABLE = "TUNEPROOF_BASE_IMAGE"


def has_apptainer() -> bool:
    return bool(shutil.which("apptainer") or shutil.which("singularity"))


def containerfile(lock: str) -> Path:
    return shipped(f"containers/{lock.removesuffix('-cuda')}.Containerfile")


def own_image(lock: str) -> Image:
    """Return the image that is built from a lock in envs/."""
    files = [
        containerfile(lock),
        *map(shipped, ["containers/install.sh", "envs/worker.in", f"envs/{lock}.in", f"envs/{lock}.lock"]),
    ]
    definition = digest([os.environ.get(BASE_VARIABLE), *map(text_digest, files)])
    return Image(lock=lock, definition=definition, file=locks.root() / f"{lock}-{definition[:12]}.sif")


def failure_mark(image: Image) -> Path:
    """Return the file whose presence keeps `container = "auto"` from trying this image again."""
    return image.file.with_suffix(".failed")
