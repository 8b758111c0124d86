import os

# Before torch or huggingface_hub is imported. The tests need no network, and two run side by side.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO")  # Importing trl would silence vLLM, in the tests' workers too.

import subprocess
import sys
import tomllib
from importlib import import_module

import pytest
from hypothesis import settings

import gpu_report
import tiny
from handover import SYSTEM
from harness import GRPO, OPD, ROOT, SFT, Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A GPU host may lack what the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.suffix == ".py":
        return collection_path.name != "test_gpu.py"


def pytest_terminal_summary(terminalreporter):
    results = [
        result for kind in ("passed", "failed", "error", "skipped") for result in terminalreporter.getreports(kind)
    ]
    if text := gpu_report.write_report([result for result in results if "gpu" in getattr(result, "keywords", ())]):
        terminalreporter.write(f"\n{text}\nThis report is in {gpu_report.FILE}.\n")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def smollm2():
    """The other tests are offline, so another process downloads it."""
    pinned = tomllib.loads((ROOT / "benchmarks" / "six-intents" / "pipeline.toml").read_text())["model"]
    fetching = "print(fetch(HubModel(id=sys.argv[1], commit=sys.argv[2])))"
    program = f"import sys; from tuneproof.runtime.models import HubModel, fetch; {fetching}"
    command = [sys.executable, "-c", program, *pinned.split("@")]
    return subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, text=True).strip()


@pytest.fixture
def project(tmp_path, model):
    """A pipeline on the tiny model, with no runs yet."""
    return Project(tmp_path / "demo", model)


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("trained") / "demo", model)
    project.runs.update(sft=dict(SFT), grpo=dict(GRPO), opd=dict(OPD))
    project.run()
    return project


@pytest.fixture
def trained(_trained, tmp_path):
    """A copy of a finished pipeline with the runs sft, grpo (from sft) and opd (taught by sft)."""
    return _trained.copy(tmp_path / "demo")


@pytest.fixture
def warm(trained):
    """The same with only sft listed, as a parent or a teacher for a run of the test's own."""
    del trained.runs["grpo"], trained.runs["opd"]
    return trained


@pytest.fixture(scope="session")
def _instructed(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("instructed") / "demo", model)
    project.task.update(system=SYSTEM, template="find {text}", answer="category")
    project.runs.update(sft=SFT | {"steps": 12}, shots={"method": "prompt", "shots": 2, "prefill": "a"})
    project.run()
    return project


@pytest.fixture
def instructed(_instructed, tmp_path):
    """A copy of a finished pipeline whose task has a system message and a template, with the runs sft and shots."""
    return _instructed.copy(tmp_path / "demo")


@pytest.fixture
def workers_here(monkeypatch):
    """Has `export`, `chat` and `predict` call their workers in this process, which has imported torch already."""
    for caller in ("export.folder", "cli.chat", "cli.predict"):
        monkeypatch.setattr(
            f"tuneproof.{caller}.run_worker",
            lambda name, *words, **_: import_module(f"tuneproof.workers.commands.{name}").main(*map(str, words)),
        )
