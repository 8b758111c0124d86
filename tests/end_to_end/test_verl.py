"""Real verl on a CPU, from a pipeline file. Each run has a twin on trl, with the same seed."""

import json
import os
import shutil
import subprocess

import pytest

import racing
from harness import GRPO, LOOPBACK_ONLY, OPD, ROOT, SFT, Project, verify
from judges import RUBRIC, make_judge
from listeners import assert_private, watched
from parity import SHOWS_ITS_GRADIENT, each_step, relative_gap
from tuneproof.proof.evidence import read_steps
from tuneproof.runtime import locks
from tuneproof.runtime.verl_variables import verl_variables
from tuneproof.stages.job import Job

pytestmark = pytest.mark.verl

VERL = {"backend": "verl"}
PPO = {"method": "ppo", "start_from": "sft", "steps": 6, "learning_rate": 3e-3, "gae_lambda": 1.0, "kl_coef": 0.01}
UNEVEN = {"steps": 5, "batch_size": 16}
"""Of the task's 33 prompts."""


@pytest.fixture(scope="module", autouse=True)
def environment():
    locks.create("verl", print)


@pytest.fixture(scope="module")
def both(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("verl") / "démo ${x}", model)
    lines = (project.folder / "train.csv").read_text().splitlines(keepends=True)
    (project.folder / "train.csv").write_text("".join(lines[:34]))
    project.task["reward"] = project.function("return (completion == answer) + 0.1 * len(completion)")
    (project.folder / "validation.csv").write_text("".join([lines[0], *lines[34:]]))
    project.task["validation"] = "validation.csv"
    curve = {"schedule": "cosine", "warmup_steps": 2, "evaluate_every": 2, "keep": "best"}
    twins = {
        "sft": SFT | UNEVEN | curve | {"weight_decay": 0.1},
        "grpo": GRPO | UNEVEN | SHOWS_ITS_GRADIENT | {"kl_coef": 0.5, "group_size": 4, "temperature": 1.2},
        "opd": OPD | SHOWS_ITS_GRADIENT | {"estimator": "sampled", "warmup_steps": 1},
    }
    project.runs.update(twins, **{f"{name}-verl": run | VERL for name, run in twins.items()})
    project.runs["sft-verl"]["gpus"] = 2
    project.runs["ppo"] = PPO
    project.runs["back-on-trl"] = GRPO | {"start_from": "sft-verl", "kl_coef": 0.5}
    result = project.command(prefix=[*LOOPBACK_ONLY, *watched(project.folder / "ports.json")])
    assert result.returncode == 0, result.stderr
    return project


@pytest.mark.slow
def test_a_prompted_teacher_and_unlabelled_prompts_give_the_gradients_of_trl(project):
    (project.folder / "more.csv").write_text("text\nred cat\nblue dog\ngreen box\n")
    project.task.update(unlabelled="more.csv", limit=5)
    opd = OPD | {"teacher": "similar", "steps": 2}
    similar = {"method": "prompt", "shots": 2, "shots_by": "similarity"}
    project.runs.update({"similar": similar, "opd": opd, "opd-verl": opd | VERL})
    result = project.command(prefix=LOOPBACK_ONLY)
    assert result.returncode == 0, result.stderr
    assert project.steps("opd-verl")[0].grad_norm == pytest.approx(project.steps("opd")[0].grad_norm, rel=1e-3)


@pytest.mark.parametrize("method", ["sft", pytest.param("grpo", marks=pytest.mark.slow)])
def test_a_races_winner_on_verl_goes_on_from_its_checkpoint_as_a_whole_training_on_trl_would(project, method):
    project.task["reward"] = project.function("return (completion == answer) + 0.1 * len(completion)")
    run = {"method": method, "learning_rate": 1e-3, "batch_size": 2} | (
        {"mask_truncated": False} if method == "grpo" else {}
    )
    racing.with_budget(project, "60s", raced=run | VERL)
    result = project.command(prefix=LOOPBACK_ONLY, inject=racing.AT_AN_EVEN_PACE)
    assert result.returncode == 0, result.stderr
    final = next(run.train for run in project.plan().runs if run.train)
    assert "resuming after step" in (final.folder / "log.txt").read_text() and verify(project.results)[0] == 0
    del project.config["budget"]
    project.runs["raced"] = run | {"steps": final.recipe.settings.steps, "schedule": "wsd"}
    project.run()
    for ours, whole in zip(read_steps(final.folder), project.steps("raced"), strict=True):
        assert (ours.prompts, ours.learning_rate) == (whole.prompts, pytest.approx(whole.learning_rate))
        assert method == "grpo" or ours.loss == pytest.approx(whole.loss, rel=1e-3)


def test_a_run_on_one_machine_lets_no_one_in(both):
    assert_private(both.folder / "ports.json")


def test_ppo_draws_second_replies_only_until_one_changes_a_reward(both):
    first, *later = each_step(both, "ppo", "reward_change")
    assert first > 0 and set(later) == {None}


def test_all_methods_are_proved_and_ranked(both):
    rows = json.loads((both.published / "leaderboard.json").read_text())["rows"]
    assert {row["run"] for row in rows if row["verdict"] == "proved"} == set(both.runs)
    assert verify(both.results)[0] == 0
    assert "2 ranks" in both.evidence("sft-verl").notes["backend"]
    assert both.stage("train", "opd-verl").receipt().cost.software["verl"] == "0.9.1"
    assert {str(tensor.dtype) for tensor in both.adapter("grpo-verl").values()} == {"float32"}


@pytest.mark.parametrize("run", ["sft-verl", "grpo-verl"])
def test_33_prompts_at_16_a_step_make_the_5_updates_that_were_asked(both, run):
    assert each_step(both, run, "applied") == [True] * 5
    assert each_step(both, run, "prompts") == each_step(both, run.removesuffix("-verl"), "prompts")


def test_sft_has_the_losses_of_trl(both):
    assert each_step(both, "sft-verl", "loss") == pytest.approx(each_step(both, "sft", "loss"), abs=1e-4)


@pytest.mark.parametrize("run", ["sft", "grpo", "opd"], ids=["cosine", "constant", "linear"])
def test_each_schedule_has_the_rates_of_trl_and_each_step_its_work(both, run):
    assert each_step(both, f"{run}-verl", "learning_rate") == each_step(both, run, "learning_rate")
    assert min(each_step(both, f"{run}-verl", "work_seconds")) > 0


def test_the_validation_curve_and_the_kept_adapter_are_those_of_trl(both):
    evidence, twin = both.evidence("sft-verl"), both.evidence("sft")
    assert list(evidence.validation_scores) == [0, 2, 4, 5]
    assert (evidence.validation_scores, evidence.kept_step) == (twin.validation_scores, twin.kept_step)
    assert evidence.kept_step and relative_gap(both, "sft-verl", "sft") < 1e-2


@pytest.mark.parametrize("run", ["grpo", "opd"])
def test_the_same_rollouts_give_the_gradients_of_trl(both, run):
    for step, twin in zip(both.steps(f"{run}-verl"), both.steps(run), strict=True):
        assert (step.tokens, step.rewards) == (twin.tokens, pytest.approx(twin.rewards))
    assert each_step(both, f"{run}-verl", "grad_norm") == pytest.approx(each_step(both, run, "grad_norm"), rel=1e-3)
    assert relative_gap(both, f"{run}-verl", run) < 1e-3


@pytest.mark.parametrize("run", ["grpo", "grpo-verl", "back-on-trl"])
def test_the_kl_after_a_warm_start_begins_at_zero(both, run):
    first, *_, last = each_step(both, run, "kl")
    assert first < 1e-8 and last > 1e-5


def test_ppos_first_value_loss_is_half_the_mean_squared_return_and_its_critic_learns(both):
    """The value head starts at zero, and with gamma and lambda at 1, a token's return is its episode's reward."""

    def with_values_of_zero(step):
        (batch,) = step.groups
        pairs = zip(batch.rewards, batch.tokens, strict=True)
        return 0.5 * sum(reward**2 * count for reward, count in pairs) / step.tokens

    first, *_, last = both.steps("ppo")
    assert first.critic.loss == pytest.approx(with_values_of_zero(first), rel=1e-5)
    assert first.loss == pytest.approx(0, abs=1e-5) and first.grad_norm > 0  # Whitened advantages have a mean of 0.
    assert last.critic.loss < 0.95 * with_values_of_zero(last) and last.critic.change > first.critic.change > 0


@pytest.mark.slow
def test_a_judge_rewards_grpo_on_verl_as_on_trl(tmp_path, model):
    """The twin trains last and with an empty cache, so that each backend asks the judge itself."""
    project = Project(tmp_path / "judged", model)
    project.task["reward"] = {"judge": str(make_judge(tmp_path / "learnt", steps=250)), "rubric": RUBRIC}
    project.runs.update(sft=SFT, judged=GRPO | SHOWS_ITS_GRADIENT | VERL)
    result = project.command(prefix=LOOPBACK_ONLY)
    assert result.returncode == 0, result.stderr
    (judge,) = json.loads((project.published / "leaderboard.json").read_text())["judges"]
    assert project.verdict("judged").outcome == "proved"
    assert judge["uses"] == ["reward"] and judge["calls"] + judge["cached"] > 6 * judge["agreement"]["items"]

    shutil.rmtree(project.results / "stages" / ".verdicts")
    project.runs["twin"] = GRPO | SHOWS_ITS_GRADIENT
    project.run(kinds=["train"])
    assert project.steps("judged")[0].rewards == pytest.approx(project.steps("twin")[0].rewards, abs=1e-4)


@pytest.mark.slow
def test_flat_groups_are_resampled_on_verl_as_on_trl(warm):
    reward = warm.function("return len(completion) if answer == 'red' else 0")
    run = GRPO | SHOWS_ITS_GRADIENT | {"resample_flat": True, "reward": reward, "steps": 3}
    warm.runs.update(twin=run, resampled=run | VERL)
    result = warm.command("--cores", "1", prefix=LOOPBACK_ONLY)
    assert result.returncode == 0, result.stderr
    assert warm.verdict("resampled").outcome == "proved"
    assert all(step.discarded_groups for step in warm.steps("resampled"))
    for field in ("prompts", "groups", "tokens", "all_tokens"):
        assert each_step(warm, "resampled", field) == each_step(warm, "twin", field)
    assert relative_gap(warm, "resampled", "twin") < 1e-3


def test_ppos_clipped_losses_by_hand():
    command = [*LOOPBACK_ONLY, locks.python_of("verl"), ROOT / "tests" / "ppo_by_hand.py"]
    policy, value = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    # Ratios 1.5, 0.5 and 1.1 are clipped to 1.2, 0.8 and 1.1 where that is worse. The fourth token is padding.
    assert policy == pytest.approx(-(1.2 * 1 + 0.8 * -2 + 1.1 * 3) / 3)
    # Values 1, 0.2 and -1 for a return of 1. Clipped to within 0.5 of 0, the first misses by 0.5.
    assert value == pytest.approx(0.5 * (0.5**2 + 0.8**2 + 2**2) / 3)


def test_the_cuda_configs_compose_against_verl(both, tmp_path):
    project = both.copy(tmp_path / "demo")
    project.config["device"] = "cuda"
    project.runs["sft-verl"] |= {"gpus": 4, "sequence_parallel": 2}
    project.runs["grpo-verl"] |= {"gpus": 16, "nodes": 2}
    project.config["ray_address"] = "127.0.0.1:6379"
    del project.runs["sft-verl"]["evaluate_every"], project.runs["sft-verl"]["keep"]  # They exclude `ray_address`.
    files = []
    for run in ("sft-verl", "grpo-verl", "opd-verl", "ppo"):
        # With the adapters that the CPU made, because no card is here to make them.
        stage = project.stage("train", run).model_copy(update={"inputs": both.stage("train", run).inputs})
        Job(stages=[stage]).write(file := tmp_path / f"{run}.json")
        files.append(file)
    command = [*LOOPBACK_ONLY, locks.python_of("verl"), ROOT / "tests" / "compose_on_verl.py", *files]
    variables = os.environ | locks.variables() | verl_variables("cuda", is_local=False)
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sft, grpo, opd, ppo = (json.loads(file.read_text()) for file in files)
    assert (sft["engine"]["ulysses_sequence_parallel_size"], sft["engine"]["dtype"]) == (2, "bfloat16")
    assert (grpo["trainer"]["nnodes"], grpo["trainer"]["n_gpus_per_node"], grpo["trainer"]["device"]) == (2, 8, "cuda")
    teacher = opd["distillation"]["teacher_models"]["teacher_model"]["inference"]
    assert grpo["actor_rollout_ref"]["rollout"]["name"] == teacher["name"] == "vllm"
    for engine in (grpo["actor_rollout_ref"]["rollout"], teacher):
        assert engine["engine_kwargs"]["vllm"]["gdn_prefill_backend"] == "triton"
    assert (ppo["critic"]["enable"], ppo["critic"]["fsdp"]["dtype"]) == (True, "bfloat16")
