"""Names the container image of each lock. Planning chooses among them, and runtime/images.py builds them."""

import csv
import io
import os
import re
import shutil
from pathlib import Path

from tuneproof.runtime import locks
from tuneproof.shipped import shipped
from tuneproof.stages.placement import Image
from tuneproof.storage import digest, text_digest

BASE_VARIABLE = "TUNEPROOF_BASE_IMAGE"
BASE = "docker://python:3.11-bookworm"
"""It has the C compiler and the headers that Triton needs, so nothing in the build needs root."""
INSTALL_APPTAINER = (
    "Without root: `conda create -p ~/apptainer -c conda-forge apptainer`, and add ~/apptainer/bin to PATH"
)


def find_apptainer() -> str | None:
    return shutil.which("apptainer") or shutil.which("singularity")


def has_apptainer() -> bool:
    return find_apptainer() is not None


def base_image() -> str:
    """Return it as Apptainer names it. A name as Docker writes it, such as `debian:12`, is one in a registry."""
    base = os.environ.get(BASE_VARIABLE) or BASE
    return base if re.match(r"[./]|\w+://|(docker|oci)(-\w+)?:", base) else f"docker://{base}"


def own_image(lock: str) -> Image:
    """Return the image that is built from a lock in envs/."""
    files = [f"containers/{name}.sh" for name in ("tools", "install", "environment")]
    files += ["envs/worker.in", f"envs/{lock}.in", f"envs/{lock}.lock"]
    definition = digest([base_image(), *(text_digest(shipped(file)) for file in files)])
    return Image(lock=lock, definition=definition, file=locks.root() / f"{lock}-{definition[:12]}.sif")


def failure_mark(image: Image) -> Path:
    """Return the file whose presence keeps `container = "auto"` from trying this image again."""
    return image.file.with_suffix(".failed")


def mount(source: Path, target: str | Path, is_writable: bool = False) -> list[str]:
    """Return a `--mount` flag. It is CSV, which unlike `--bind` can hold commas and colons."""
    fields = ["type=bind", f"src={source}", f"dst={target}"]
    csv.writer(text := io.StringIO(), lineterminator="").writerow(fields if is_writable else [*fields, "ro"])
    return ["--mount", text.getvalue()]
