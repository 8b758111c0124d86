"""`tuneproof doctor`: what this machine offers, and the remedy for what it lacks. It installs nothing."""

import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import InputError
from tuneproof.recipe import containers, environment, locked
from tuneproof.recipe.models import cached_folder, fetch, resolve_model
from tuneproof.recipe.recipes import HubModel
from tuneproof.shipped import shipped
from tuneproof.tasks.user.sandbox import require_sandbox


class Finding(NamedTuple):
    subject: str
    found: str
    remedy: str = ""


def examine(model: str) -> None:
    device, precision = environment.choose_device("auto", "auto")
    for one in [_device(device, precision), *_environments(device), *_containers(device), *_extras(), _model(model)]:
        print(f"{'--' if one.remedy else 'ok'}  {one.subject:<11} {one.found}")
        if one.remedy:
            print(f"{'':<16}{one.remedy}")


def _device(device: str, precision: str) -> Finding:
    if device == "cuda":
        return Finding("devices", f"{environment.visible_cards()} GPUs, in {precision}")
    remedy = "To use a GPU, make `nvidia-smi` list it, and check CUDA_VISIBLE_DEVICES."
    return Finding("devices", f"no GPU: runs use the CPU, in {precision}", remedy)


def _environments(device: str) -> Iterator[Finding]:
    is_installed = environment.trainers_are_installed()
    if is_installed:
        versions = ", ".join(f"{name} {environment.installed_version(name)}" for name in ("trl", "torch"))
        yield Finding("trl", f"{versions}, in {sys.prefix}")
    for lock in ["trl"] * (not is_installed) + (["trl-cuda", "verl-cuda"] if device == "cuda" else ["verl"]):
        if locked.is_ready(lock):
            yield Finding(lock, str(locked.python_of(lock).parents[1]))
        else:
            remedy = f"The first run that needs it makes it. To do so now: python -m tuneproof.recipe.locked {lock}"
            yield Finding(lock, "its environment is not made yet", remedy)


def _containers(device: str) -> Iterator[Finding]:
    if not containers.has_apptainer():
        yield Finding("apptainer", "not installed: runs use virtual environments", "For images, install Apptainer.")
        return
    yield Finding("apptainer", str(shutil.which("apptainer") or shutil.which("singularity")))
    for backend in ("trl", "verl"):
        image, subject = containers.own_image(backend + "-cuda" * (device == "cuda")), f"{backend} image"
        if image.file.exists():
            yield Finding(subject, str(image.file))
        elif (mark := containers.failure_mark(image)).exists():
            yield Finding(subject, "its build failed", f"See {mark.with_suffix('.log')}, then remove {mark}.")
        elif shutil.which("podman"):
            remedy = f"The first run that needs it builds it. Now: python -m tuneproof.workflow.images {image.lock}"
            yield Finding(subject, "not built yet", remedy)
        else:
            yield Finding(subject, "cannot be built here", "Install podman, or name an image in `container_images`.")


def _extras() -> Iterator[Finding]:
    try:
        require_sandbox()
        yield Finding("sandbox", "bubblewrap starts")
    except InputError as error:
        yield Finding("sandbox", "tasks cannot execute a model's output", str(error))
    if not shutil.which("sbatch"):
        yield Finding("slurm", "no sbatch", "For a cluster, run tuneproof on its login node.")
    elif not find_spec("snakemake_executor_plugin_slurm"):
        yield Finding("slurm", "Snakemake's executor is missing", "Install tuneproof with its `slurm` extra.")
    else:
        yield Finding("slurm", "sbatch and Snakemake's executor are there")
    yield Finding("profiles", str(shipped("profiles")))


def _model(name: str) -> Finding:
    try:
        model, folder = resolve_model(name, Path.cwd())
        if isinstance(model, HubModel) and not (folder := cached_folder(model)):
            fetch(model, weights=False)
            return Finding("model", f"{model.id} can be fetched")
    except InputError as error:
        return Finding("model", "cannot be had", str(error))
    return Finding("model", f"{name.partition('@')[0]} is in {folder}")
