"""Decides whether a stage runs in an image, and in which. It builds nothing."""

import os
import shutil
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

from tuneproof.recipe import environment, locked
from tuneproof.recipe.code import imported_packages
from tuneproof.recipe.pipeline import Pipeline
from tuneproof.recipe.recipes import Backend
from tuneproof.recipe.resolver import Resolver
from tuneproof.recipe.stage import Image
from tuneproof.shipped import shipped
from tuneproof.storage import digest, file_digest
from tuneproof.tasks.user.code import UserCode

BASE_VARIABLE = "TUNEPROOF_BASE_IMAGE"
NO_APPTAINER = "Apptainer is not installed"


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
    return Image(lock=lock, definition=definition, file=locked.root() / f"{lock}-{definition[:12]}.sif")


def failure_mark(image: Image) -> Path:
    """While it is there, "auto" does not try that image again."""
    return image.file.with_suffix(".failed")


class Containers:
    def __init__(self, pipeline: Pipeline, resolver: Resolver, device: str) -> None:
        self._pipeline, self._resolver, self._device = pipeline, resolver, device
        self._image = cache(self._find)

    def choose(self, backend: Backend, code: Iterable[UserCode]) -> Image | str:
        """The image for a stage that runs `code`, or why it has none."""
        if self._pipeline.container == "none":
            return '`container` is "none"'
        image = self._image(backend)
        if self._pipeline.container == "apptainer":
            if isinstance(image, str):
                remedy = "Install Apptainer" if image == NO_APPTAINER else "Name one in `container_images`"
                raise self._resolver.error("container", f"an image is demanded, but {image}. {remedy}.")
            return image
        if isinstance(image, str):
            return image
        if not image.file.exists() and failure_mark(image).exists():
            return f"the image could not be made (to try again, remove {failure_mark(image)})"
        if backend == "verl" and self._pipeline.ray_address:
            return "the Ray cluster runs outside the image"
        is_own = backend not in self._pipeline.container_images
        obstacles = filter(None, (_obstacle(one, image.lock) for one in code if is_own))
        return next(obstacles, image.model_copy(update={"is_optional": True}))

    def _find(self, backend: Backend) -> Image | str:
        lock = backend + "-cuda" * (self._device == "cuda")
        if not has_apptainer():
            return NO_APPTAINER
        if (named := self._pipeline.container_images.get(backend)) is None:
            image = own_image(lock)
            return image if image.file.exists() or shutil.which("podman") else "there is no podman to build one with"
        if "://" in named:
            file = locked.root() / f"pulled-{digest(named)[:12]}.sif"
            return Image(lock=lock, definition=digest(named), file=file, address=named)
        file = self._resolver.user_file(f"container_images.{backend}", named)
        return Image(lock=lock, definition=file_digest(file), file=file)


def _obstacle(code: UserCode, lock: str) -> str | None:
    """Code that runs on the host must not start to fail because Apptainer was installed."""
    if code.sandboxed or not code.main:
        return "the task runs programs of the host"
    files = [path for path in (code.main, *code.files.values()) if path.suffix == ".py"]
    for package in sorted({package for file in files for package in imported_packages(file)} - {"tuneproof"}):
        providers = _providers().get(package, [])
        if providers and not any(environment.is_for_workers(name, lock) for name in providers):
            return f"{code.main.name} imports {package}, which the image may lack"
    return None


_providers = cache(metadata.packages_distributions)
