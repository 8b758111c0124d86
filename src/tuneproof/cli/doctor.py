"""`tuneproof doctor`: what this machine or a cluster offers, and the remedy for what it lacks. It installs nothing."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tuneproof.config.site import Site
from tuneproof.errors import InputError
from tuneproof.runtime import containers, devices, driver, locks, software
from tuneproof.runtime.backends import BACKENDS, EVALUATING_BACKEND, needed_locks
from tuneproof.runtime.models import cached_folder, fetch, resolve_model
from tuneproof.shipped import shipped
from tuneproof.stages.recipes import HubModel
from tuneproof.tasks.user.sandbox import require_sandbox
from tuneproof.workflow.profiles import Profile, read_profile, require_slurm


class Diagnosis(NamedTuple):
    subject: str
    finding: str
    remedy: str = ""


def examine(model: str, profile_name: str | None) -> None:
    site = (profile := read_profile(profile_name)).site
    device, findings = _cluster(profile) if site.is_cluster else _this_machine(site)
    diagnoses = [
        *findings,
        *_environments(site, device),
        *_containers(device),
        *_extras(),
        _model(model),
    ]
    for subject, finding, remedy in diagnoses:
        print(f"{'--' if remedy else 'ok'}  {subject:<11} {finding}")
        if remedy:
            print(f"{'':<16}{remedy}")


def _this_machine(site: Site) -> tuple[str, list[Diagnosis]]:
    """Return the device that "auto" means, and what is found of it."""
    try:
        device, precision = devices.choose_device(site.device, site.precision)
    except InputError as error:
        return "cpu", [Diagnosis("devices", "nvidia-smi fails, so a pipeline must name its device", str(error))]
    if device == "cpu":
        remedy = "To use a GPU, make `nvidia-smi` list it, and check CUDA_VISIBLE_DEVICES."
        return device, [Diagnosis("devices", "no GPU: runs use the CPU, in fp32", remedy)]
    memory = f" of at least {card / 2**30:.1f} GiB" if (card := site.card_bytes()) else ""
    cards = Diagnosis("devices", f"{devices.visible_cards()} GPUs{memory}, in {precision}")
    return device, [cards, *_driver(device), *_compiler(device)]


def _cluster(profile: Profile) -> tuple[str, list[Diagnosis]]:
    """Do the same from the profile. This node's cards and compiler say nothing of the compute nodes'."""
    site = profile.site
    if site.device == "cuda":
        memory = f" of {site.card_gib:.1f} GiB" if site.card_gib else ""
        finding = f"by the profile, GPUs{memory}, in {'bf16' if site.has_bf16() else 'fp32'}"
        remedy = "" if memory else "For `plan` to tell what fits, set `card_gib` in its site.yaml."
    elif site.device == "cpu":
        finding, remedy = "by the profile, CPUs, in fp32", ""
    else:
        finding, remedy = "the profile names none", "Set `device` in its site.yaml, or in each pipeline."
    findings = [Diagnosis("devices", finding, remedy)]
    try:
        require_slurm(profile.flags)
    except InputError as error:
        findings.append(Diagnosis("profile", "no job would be submitted", str(error)))
    return "cuda" if site.device == "cuda" else "cpu", findings


def _driver(device: str) -> Iterator[Diagnosis]:
    if device != "cuda":
        return
    if version := devices.driver_version():
        problems = list(filter(None, map(driver.driver_problem, needed_locks(device))))
        for problem in problems:
            yield Diagnosis("driver", f"{version}, or a card, is too old", problem[0].upper() + problem[1:])
        if not problems:
            yield Diagnosis("driver", f"{version} is new enough")
    if software.trainers_are_installed() and not driver.installed_cuda():
        remedy = "Install its CUDA build in its place, or leave torch out so that runs use the locked one."
        yield Diagnosis("torch", "the installed build has no CUDA", remedy)


def _compiler(device: str) -> Iterator[Diagnosis]:
    """On a card, Triton 3.7 compiles a Python extension before it runs any kernel, such as those of vLLM."""
    if device != "cuda":
        return
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
    if compiler and has_headers:
        yield Diagnosis("compiler", f"{compiler} and Python's headers are there")
    else:
        remedy = "Outside an image, vLLM cannot start without both. On Debian and Ubuntu: apt install gcc python3-dev"
        yield Diagnosis("compiler", "Triton finds no Python.h" if compiler else "Triton finds no C compiler", remedy)


def _environments(site: Site, device: str) -> Iterator[Diagnosis]:
    all_locked = [backend.lock(device) for backend in BACKENDS.values()]
    for lock in all_locked if site.needs_cuda_locks(device) else needed_locks(device):
        if lock is None:  # This is the environment of tuneproof itself.
            versions = ", ".join(
                f"{name} {software.installed_version(name)}" for name in (EVALUATING_BACKEND.name, "torch")
            )
            yield Diagnosis(EVALUATING_BACKEND.name, f"{versions}, in {sys.prefix}")
        elif locks.is_ready(lock):
            yield Diagnosis(lock, str(locks.python_of(lock).parents[1]))
        elif problem := locks.python_problem(lock):
            yield Diagnosis(lock, "its packages do not exist for this Python", problem)
        else:
            remedy = f"The first run that needs it makes it. To do so now: tuneproof setup {lock}"
            yield Diagnosis(lock, "its environment is not made yet", remedy)


def _containers(device: str) -> Iterator[Diagnosis]:
    if not containers.has_apptainer():
        yield Diagnosis("apptainer", "not installed: runs use virtual environments", f"{containers.INSTALL_APPTAINER}.")
        return
    yield Diagnosis("apptainer", str(containers.find_apptainer()))
    for backend in BACKENDS.values():
        image = containers.own_image(backend.lock(device))
        subject = f"{backend.name} image"
        if image.file.exists():
            yield Diagnosis(subject, str(image.file))
        elif (mark := containers.failure_mark(image)).exists():
            yield Diagnosis(subject, "its build failed", f"See {mark.with_suffix('.log')}, then remove {mark}.")
        else:
            remedy = f"The first run that needs it builds it. To do so now: tuneproof setup {image.lock}"
            yield Diagnosis(subject, "not built yet", remedy)


def _extras() -> Iterator[Diagnosis]:
    try:
        require_sandbox()
        yield Diagnosis("sandbox", "bubblewrap starts")
    except InputError as error:
        yield Diagnosis("sandbox", "tasks cannot execute a model's output", str(error))
    if not shutil.which("sbatch"):
        yield Diagnosis("slurm", "no sbatch", "For a cluster, run tuneproof on its login node.")
    elif not find_spec("snakemake_executor_plugin_slurm"):
        yield Diagnosis("slurm", "Snakemake's executor is missing", "Install tuneproof with its `slurm` extra.")
    else:
        yield Diagnosis("slurm", "sbatch and Snakemake's executor are there")
    yield Diagnosis("profiles", str(shipped("profiles")))


def _model(name: str) -> Diagnosis:
    try:
        model, folder = resolve_model(name, Path.cwd())
        if isinstance(model, HubModel) and not (folder := cached_folder(model)):
            fetch(model, weights=False)
            return Diagnosis("model", f"{model.id} can be fetched")
    except InputError as error:
        return Diagnosis("model", "cannot be had", str(error))
    return Diagnosis("model", f"{name.partition('@')[0]} is in {folder}")
