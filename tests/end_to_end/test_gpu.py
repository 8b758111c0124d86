"""`make test-gpu`: confirms the CUDA and vLLM paths on your own cards. It first installs their environments."""

import pytest

import tiny
from harness import GRPO, LOOPBACK_ONLY, OPD, RUNS, SFT, Project
from parity import each_step
from tuneproof.runtime import locks
from tuneproof.runtime.devices import visible_cards

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not visible_cards(), reason="needs a GPU")]

VERL = {"backend": "verl"}
WORDS = [*tiny.WORDS, *map(str, range(256 - len(tiny.WORDS)))]
LONGER = {"steps": 30, "learning_rate": 3e-3}


@pytest.fixture
def project(tmp_path):
    """With sizes that vLLM has kernels for."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
    project = Project(tmp_path / "demo", tiny.make_model(tmp_path / "model", words=WORDS, **sizes))
    project.config["device"] = "cuda"
    project.task["reward"] = project.function("return (completion == answer) + 0.1 * random.random()")
    return project


def must_be_proved(project):
    for name in {stage.environment for stage in project.plan().stages()} - {None}:
        locks.create(name, print)
    result = project.command(prefix=LOOPBACK_ONLY)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "keys", [{}, {"fast_path": False}, {"precision": "fp32"}, {"sampler": "vllm"}], ids=lambda keys: str(keys)
)
def test_all_methods_on_trl(project, keys):
    project.config.update(keys, runs=RUNS | {"sft": SFT | LONGER})
    must_be_proved(project)


def test_vllm_scores_as_transformers_does(project):
    project.runs["sft"], scores = SFT | LONGER, []
    for sampler in ("transformers", "vllm"):
        project.config["sampler"] = sampler
        must_be_proved(project)
        scores += [row.score for row in project.run().rows if row.run == "sft"]
    assert scores[0] > 0.5 and scores[1] == pytest.approx(scores[0], abs=0.12)


@pytest.mark.parametrize("layout", [{"gpus": 1}, {"gpus": 2}, {"gpus": 2, "sequence_parallel": 2}], ids=str)
def test_sft_and_grpo_on_verl(project, layout):
    if visible_cards() < layout["gpus"]:
        pytest.skip("needs two GPUs")
    project.runs.update(twin=SFT | LONGER, sft=SFT | LONGER | VERL | layout, grpo=GRPO | VERL | layout)
    must_be_proved(project)
    assert each_step(project, "sft", "loss")[:3] == pytest.approx(each_step(project, "twin", "loss")[:3], rel=0.05)


@pytest.mark.skipif(visible_cards() < 2, reason="needs two GPUs")
def test_opd_on_verl(project):
    project.runs.update(sft=SFT | LONGER, opd=OPD | VERL | {"estimator": "sampled"})
    must_be_proved(project)


@pytest.mark.skipif(visible_cards() < 2, reason="needs two GPUs")
def test_two_runs_on_verl_side_by_side_over_several_turns(project):
    (project.folder / "game.py").write_text("class Again:\n    def step(self, reply):\n        return 'find a cup'\n")
    project.task.update(environment="game.py:Again", max_turns=2)
    project.config.update(seeds=[0, 1], runs={"sft": SFT | LONGER, "grpo": GRPO | VERL})
    must_be_proved(project)
