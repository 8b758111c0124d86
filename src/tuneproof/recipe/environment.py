"""The software and the device that will run a worker, found without importing torch."""

import os
import re
import subprocess
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from typing import Literal

from tuneproof.recipe.recipes import Precision
from tuneproof.shipped import shipped

EVALUATION_PACKAGES = ("torch", "transformers", "tokenizers", "peft")
TRAINING_PACKAGES = (*EVALUATION_PACKAGES, "trl", "accelerate", "datasets")
VERL_PACKAGES = (*EVALUATION_PACKAGES, "verl", "ray", "tensordict", "transferqueue")
FIRST_BF16_CAPABILITY = 8.0


@cache
def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def trainers_are_installed() -> bool:
    return all(map(installed_version, TRAINING_PACKAGES))


def public_version(version: str) -> str:
    """Without a local label such as torch's `+cpu`, which is recorded but not fingerprinted."""
    return version.partition("+")[0]


def versions(packages: Iterable[str], lock: str | None = None) -> dict[str, str]:
    """Those of a locked environment, or else from this one if the workers can run in it, otherwise from its lock."""
    installed = {name: installed_version(name) for name in packages} if not lock and trainers_are_installed() else {}
    return {name: public_version(installed.get(name) or _locked_versions(lock or "trl")[name]) for name in packages}


def own_versions(packages: Iterable[str]) -> dict[str, str]:
    """Of packages that tuneproof itself depends on, for a stage that always runs beside it."""
    return {name: public_version(metadata.version(name)) for name in packages}


@cache
def _locked_versions(lock: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w.-]+)==(\S+)", shipped(f"envs/{lock}.lock").read_text(), re.MULTILINE))


def has(package: str, lock: str | None) -> bool:
    return package in _locked_versions(lock) if lock else bool(installed_version(package))


def is_for_workers(package: str, lock: str) -> bool:
    """The lock of trl also pins tuneproof's own tools, which a worker's environment goes without."""
    name = re.sub(r"[-_.]+", "-", package).lower()
    return name in _locked_versions(lock) and name in _locked_versions("verl")


def choose_device(device: str, precision: str) -> tuple[Literal["cpu", "cuda"], Precision]:
    """Resolves "auto". A named "cuda" is taken on trust, because a login node has no GPU."""
    capabilities = [] if device == "cpu" else _gpu_capabilities()
    on_gpu = device == "cuda" or bool(capabilities)
    has_bf16 = on_gpu and all(capability >= FIRST_BF16_CAPABILITY for capability in capabilities)
    return "cuda" if on_gpu else "cpu", "bf16" if precision == "bf16" or (precision == "auto" and has_bf16) else "fp32"


def gpu_ids() -> list[str]:
    """The cards that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for part in visible.split(",") if (name := part.strip()) not in ("", "-1")]
    return [str(index) for index in range(max(1, len(_gpu_capabilities())))]


def visible_cards() -> int:
    """0 on a machine without any, such as a login node."""
    return len(gpu_ids()) if _gpu_capabilities() else 0


def _gpu_capabilities() -> list[float]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
        return [float(line) for line in listing.split()]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
