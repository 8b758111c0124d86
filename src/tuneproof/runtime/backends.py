"""What each backend is made of and what it can do. Planning, the workers and `doctor` learn of one only from here."""

from collections.abc import Callable
from typing import NamedTuple

from tuneproof.runtime import locks
from tuneproof.runtime.software import EVALUATION_PACKAGES, TRAINING_PACKAGES, vllm_is_installed
from tuneproof.runtime.verl_variables import verl_variables


class Feature(NamedTuple):
    """Something that a run or its task can ask for, and that not every backend has."""

    title: str
    key: str
    """Planning refuses a run that cannot have the feature under this key of its table."""
    remedy: str


_ON_TRL = 'Set `backend = "trl"`'
_ON_VERL = 'Set `backend = "verl"`, or remove it'
IMAGES = Feature("Images", "backend", _ON_TRL)
STRUCTURED_OUTPUT = Feature("Structured output", "backend", _ON_TRL)
NF4 = Feature("4-bit weights", "backend", f"{_ON_TRL}, or remove `quantization`")
TOKEN_TREE = Feature("The token tree", "fast_path", "Remove `fast_path`")
SEVERAL_GPUS = Feature("Several GPUs", "gpus", _ON_VERL)
SEQUENCE_PARALLELISM = Feature("Sequence parallelism", "sequence_parallel", _ON_VERL)
SEVERAL_NODES = Feature("Several nodes", "nodes", _ON_VERL)


class BackendSpec(NamedTuple):
    """All that tuneproof knows of a backend, apart from its trainers in `workers/NAME/`."""

    name: str
    packages: tuple[str, ...]
    """The versions of these go into the recipes of its trainings."""
    features: tuple[Feature, ...]
    """Planning refuses a run that asks for any other feature."""
    shares_evaluation_venv: bool = False
    """If set, it trains wherever models are evaluated. Otherwise it always gets the environment of its own lock."""
    runs_on_ray: bool = False
    """If set, it can join `ray_address`, its teacher takes a GPU, and it samples with vLLM wherever there is one."""
    variables: Callable[[str, bool], dict[str, str]] = lambda device, is_local: {}
    """Gives the environment variables that must be set before its library is imported."""

    def lock(self, device: str) -> str:
        """Return the name of the lock in envs/ from which its image and its virtual environment are made."""
        return f"{self.name}-cuda" if device == "cuda" else self.name

    def venv(self, device: str, sampler: str) -> str | None:
        """Return the lock whose virtual environment runs it, or None for the environment of tuneproof itself."""
        if self.shares_evaluation_venv and (sampler != "vllm" or vllm_is_installed(device)):
            return locks.for_trainers()
        return self.lock(device)


TRL = BackendSpec("trl", TRAINING_PACKAGES, (IMAGES, STRUCTURED_OUTPUT, NF4, TOKEN_TREE), shares_evaluation_venv=True)
VERL = BackendSpec(
    "verl",
    packages=(*EVALUATION_PACKAGES, "verl", "ray", "tensordict", "transferqueue"),
    features=(SEVERAL_GPUS, SEQUENCE_PARALLELISM, SEVERAL_NODES),
    runs_on_ray=True,
    variables=verl_variables,
)
BACKENDS = {backend.name: backend for backend in (TRL, VERL)}
EVALUATING_BACKEND = TRL
"""Whichever backend trained an adapter, it is proved and scored in this one's environment or image."""


def needed_locks(device: str) -> list[str | None]:
    """Return the locks of all virtual environments that runs on this device use. None is tuneproof's own."""
    samplers = ["transformers", "vllm"] if device == "cuda" else ["transformers"]
    needed = (backend.venv(device, sampler) for backend in BACKENDS.values() for sampler in samplers)
    return list(dict.fromkeys(needed))
