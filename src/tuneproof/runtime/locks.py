"""Makes virtual environments from the locks in envs/, for workers that cannot share tuneproof's own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tuneproof.errors import InputError
from tuneproof.runtime.software import trainers_are_installed
from tuneproof.shipped import PACKAGE, shipped
from tuneproof.storage import digest, text_digest
from tuneproof.tasks.user import code

FOLDER_VARIABLE = "TUNEPROOF_ENVS"
READY = "ready"
NEWEST_PYTHON = {"verl": (3, 12), "verl-cuda": (3, 12)}
"""verl 0.9.1 refuses to be installed on a later one."""


def root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(FOLDER_VARIABLE) or cache / "tuneproof" / "envs").absolute()


def python_of(name: str) -> Path:
    """Each state of a lock has a folder of its own, so an upgrade never changes an environment that is in use."""
    key = digest([text_digest(shipped(f"envs/{name}.lock")), sys.base_prefix, sys.version_info[:2]])
    return root() / f"{name}-{key[:12]}" / "bin" / "python"


def is_ready(name: str) -> bool:
    return (python_of(name).parents[1] / READY).exists()


def python_problem(name: str) -> str | None:
    """Return why the lock's packages do not exist for this Python, and what to do."""
    if (newest := NEWEST_PYTHON.get(name)) is None or sys.version_info[:2] <= newest:
        return None
    version = ".".join(map(str, newest))
    return (
        f"The {name} environment needs Python {version} or older. Install tuneproof with that "
        f"(`make setup PYTHON=python{version}`, in a new .venv), or install Apptainer, whose image has its own."
    )


def for_trainers() -> str | None:
    """Return the lock whose environment has trl and transformers, or None if tuneproof's own has them."""
    return None if trainers_are_installed() else "trl"


def pip_arguments(name: str, envs: Path) -> list[str]:
    """Return what `pip install` needs to install a lock that lies in the folder `envs`."""
    if name.endswith("-cuda"):  # These are complete. pip's resolver would add FlashInfer: see the Makefile.
        return ["--no-deps", "--requirement", f"{envs}/{name}.lock"]
    # A lock for a CPU leaves it to pip whether torch needs CUDA's libraries.
    return ["--constraint", f"{envs}/{name}.lock", "--requirement", f"{envs}/{name}.in"]


def create(name: str, say: Callable[[str], None]) -> None:
    """Make the environment unless it is there. One that was cut short is made again."""
    folder = (python := python_of(name)).parents[1]
    if is_ready(name):
        return
    if problem := python_problem(name):
        raise InputError(problem)
    with FileLock(folder.with_suffix(".lock")):
        if is_ready(name):
            return
        say(f"Creating the {name} environment in {folder}. This takes some minutes, once.")
        shutil.rmtree(folder, ignore_errors=True)
        wanted = pip_arguments(name, shipped("envs"))
        steps = [[sys.executable, "-m", "venv", folder], [python, "-m", "pip", "install", "--compile", *wanted]]
        with (log := folder.with_suffix(".log")).open("w") as output:
            if any(subprocess.run(list(map(str, step)), stdout=output, stderr=output).returncode for step in steps):
                raise InputError(f"the {name} environment could not be installed. See {log}, mend that and run again.")
        (folder / READY).touch()


def link_to(original: Path, name: str) -> Path:
    """Return a link to `original` that is called `name`, and is alone in its folder."""
    link = root() / f"link-{digest(str(original))[:12]}" / name
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(original)
    return link


def variables() -> dict[str, str]:
    """Return the variables with which such an environment imports this tuneproof, and no package beside it."""
    link = link_to(PACKAGE, PACKAGE.name)
    path = os.pathsep.join(filter(None, [str(link.parent), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, **code.handed_on()}


def run_worker(command: str | None, *arguments: object, needs_trainers: bool = True) -> int:
    """Run a module of workers/commands/, or with None a job, outside the workflow. Return its exit code."""
    python, passed = sys.executable, os.environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # As in a run.
    if needs_trainers:  # Its models are fetched already. Online, bitsandbytes 0.50 fetches code as peft imports it.
        passed["HF_HUB_OFFLINE"] = "1"
    if needs_trainers and (name := for_trainers()):
        create(name, lambda text: print(text, file=sys.stderr))
        python, passed = str(python_of(name)), passed | variables()
    module = ["tuneproof.workers.commands", command] if command else ["tuneproof.workers"]
    return subprocess.run([python, "-P", "-m", *module, *map(str, arguments)], env=passed).returncode
