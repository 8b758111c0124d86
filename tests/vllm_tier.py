"""What the tests of `make test-vllm` share. They import vLLM only when they run, so that any Python collects them."""

import pytest

from harness import Project
from tuneproof.runtime.devices import visible_cards
from tuneproof.runtime.vllm_memory import Workload
from tuneproof.stages.placement import VllmNeeds
from tuneproof.stages.recipes import Runtime
from tuneproof.workers.sampling.vllm_sampler import VllmSampler

PLACES = [("cuda", "bf16")] if visible_cards() else [("cpu", "fp32"), ("cpu", "bf16")]
"""vllm_on_cpu/run hides the cards. Where there is one, `make test-vllm` goes on to run the tests with "cuda" in it."""
everywhere = pytest.mark.parametrize("place", PLACES, ids="-".join, scope="module")


def runtime_of(device="cpu", precision="fp32"):
    return Runtime(device=device, precision=precision, gpus=int(device == "cuda"), fast_path=True, software={})


def open_sampler(model, adapter=None, place=("cpu", "fp32"), work=Workload(), **needs):  # noqa: B008
    return VllmSampler(model, runtime_of(*place), work, adapter, VllmNeeds(**needs))


def vllm_project(folder, model, place=("cpu", "fp32"), **runs):
    project = Project(folder / "demo", model)
    project.config.update(sampler="vllm", device=place[0], precision=place[1], runs=runs)
    return project


def import_architecture(name):
    """Return vLLM's class. Once it is registered as a class, vLLM does not start a process to look at it."""
    from vllm import ModelRegistry

    ModelRegistry.register_model(name, found := ModelRegistry.models[name].load_model_cls())
    return found
