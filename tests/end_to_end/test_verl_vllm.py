"""verl's own vLLM servers on a CPU, as the policy's sampler and as the teacher, in the environment that a GPU gets.

That environment takes 10 GB, and each start some minutes.
"""

import os
import re

import pytest

from families import make_family
from harness import GRPO, OPD, ROOT, SFT, Project, run_in_a_worker
from listeners import assert_private, watched
from parity import each_step
from tuneproof.planning.placement.placer import Placer
from tuneproof.runtime import locks
from tuneproof.runtime.backends import VERL, BackendSpec

pytestmark = [pytest.mark.verl, pytest.mark.slow]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Gemma 3 in bf16, on two turns with a stop string. Planning places verl's runs as on a card of 24 GiB."""
    for name in ("verl", "verl-cuda"):
        locks.create(name, print)
    place, venv = Placer._place, BackendSpec.venv

    def place_with_vllm(placer, task, backend, runtime, packages, code, choose):
        chosen = (lambda image: choose(image)._replace(sampler="vllm")) if backend is VERL else choose
        return place(placer, task, backend, runtime, packages, code, chosen)

    monkeypatch.setattr(Placer, "_place", place_with_vllm)
    monkeypatch.setattr(BackendSpec, "venv", lambda spec, *rest: "verl-cuda" if spec is VERL else venv(spec, *rest))
    (smi := tmp_path / "nvidia-smi").write_text('#!/bin/sh\ncase "$1" in *memory.total) echo 24576 MiB;; esac\n')
    smi.chmod(0o755)
    project = Project(tmp_path / "demo", make_family(tmp_path / "model", "gemma3", head_dim=32))
    project.config["precision"] = "bf16"
    # The prompts fill whole blocks of vLLM's prefix cache, where an old adapter's keys could stay.
    project.task.update(system="a red cat " * 20, max_new_tokens=6, stop=["e"])
    (project.folder / "game.py").write_text("class Again:\n    def step(self, reply):\n        return 'find a cup'\n")
    project.task.update(environment="game.py:Again", max_turns=2)
    project.runs["sft"] = SFT
    return project


def train_on_verl(project, run):
    project.run(kinds=["data", "train", "prove"])
    project.runs["run"] = run | {"backend": "verl"}
    assert project.stage("train", "run").recipe.runtime.sampler == "vllm"
    stage, path = project.stage("train", "run"), f"{project.folder.parent}{os.pathsep}{os.environ['PATH']}"
    # vLLM 0.24 compiles a few functions whatever the platform says, which takes a minute.
    prefix = [ROOT / "tests" / "vllm_on_cpu" / "run", *watched(project.folder / "ports.json")]
    run_in_a_worker([stage], prefix, PATH=path, TORCH_COMPILE_DISABLE="1")
    assert_private(project.folder / "ports.json")
    project.run(kinds=["prove"])
    assert project.verdict("run").outcome == "proved"
    assert stage.receipt().cost.software["vllm"] == "0.24.0"
    assert max(each_step(project, "run", "sampler_gap")) < 0.05
    log = (stage.folder / "log.txt").read_text()  # It has `vllm serve`'s arguments, and the card's share among them.
    assert "'0.875'" in log and re.search(r"'--gdn.prefill.backend',\s+'triton'", log)


def test_grpo_with_a_kl_term(project):
    project.task["reward"] = project.function("return len(completion) + random.random()")
    run = GRPO | {"kl_coef": 0.05, "temperature": 1.2, "learning_rate": 1e-2, "mask_truncated": False}
    train_on_verl(project, run)

    first_kl, *_, last_kl = each_step(project, "run", "kl")
    assert first_kl < 1e-6 and last_kl > 0.05


def test_opd_from_a_teacher_with_an_adapter(project):
    project.runs["twin"] = opd = OPD | {"estimator": "sampled", "batch_size": 16, "steps": 3}
    train_on_verl(project, opd)

    # The two samplers draw other tokens, so only the means over them can agree.
    assert project.steps("run")[0].teacher_gap == pytest.approx(project.steps("twin")[0].teacher_gap, rel=0.4)
