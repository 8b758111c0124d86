"""The real commands, with Snakemake and a process for each stage."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from harness import GRPO, LOOPBACK_ONLY, ROOT, RUNS, SFT, Project, finished, snakemake, snapshot, verify
from tuneproof.planning.planner import expand

TRAINING_ONLY = ("torch", "transformers", "trl", "peft", "accelerate", "datasets")


def test_snakemake_trains_proves_and_ranks_and_then_has_nothing_to_do(tmp_path, model):
    project = Project(tmp_path / "a {folder} with spaces and é", model)
    project.runs.update(RUNS)
    first = snakemake(project)
    assert first.returncode == 0, first.stderr
    assert re.search(r"colours/sft seed 0\] step 8/8  loss [\d.]+\n", first.stderr)
    assert re.search(r"colours/grpo seed 0\] step 4/4  reward [\d.]+\n", first.stderr)
    assert all(re.search(rf"\d +{run} +{run} +[\d.]+%", first.stdout) for run in ("base", *RUNS))
    places = [line.split(maxsplit=1)[1].split(" (")[0] for line in first.stdout.splitlines()[-4:]]
    assert all((project.folder / place).exists() for place in places)
    assert [run["verdict"] for run in verify(project.results)[1]] == ["proved"] * 3

    before = snapshot(project.results)
    second = snakemake(project)
    assert (second.returncode, second.stdout) == (0, first.stdout)
    assert snapshot(project.results) == before
    assert 'Using a virtual environment, and no image: `container` is "none"' in first.stderr
    assert project.stage("train", "sft").receipt().cost.environment == "virtual environment"
    assert not list((project.folder / ".snakemake" / "tuneproof").iterdir())


@pytest.mark.extended
def test_a_constant_reward_is_rejected_from_the_base_and_from_a_parent(warm):
    warm.task["reward"] = warm.function("return 1.0")
    warm.runs.update(warm=GRPO, cold=GRPO | {"start_from": "base"}, child=SFT | {"start_from": "warm"})
    result = warm.command()
    assert result.returncode == 3, result.stderr
    board = json.loads((warm.published / "leaderboard.json").read_text())
    assert "demo/leaderboard.html" in (warm.results / "index.html").read_text()
    assert {row["run"] for row in board["rows"]} == {"base", "sft"}
    assert {run["run"]: run["codes"][0] for run in board["rejected"]} == dict.fromkeys(
        ["warm", "cold"], "no_reward_variance"
    )
    assert "all 16 groups were all-right (every reward was 1). Use harder prompts" in result.stdout
    assert "Traceback" not in result.stderr
    assert verify(warm.results)[0] == 3

    before = snapshot(warm.results)
    assert warm.command().returncode == 3
    plain = snakemake(warm)
    assert (plain.returncode, plain.stdout.count("Lift over base")) == (3, 1)
    assert snapshot(warm.results) == before


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    """Options for a Python whose packages are ours less the trainers, metadata included."""
    packages = tmp_path_factory.mktemp("packages")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not path.name.startswith(TRAINING_ONLY):
            (packages / path.name).symlink_to(path)
    return {"python": (sys.executable, "-S"), "PYTHONPATH": os.pathsep.join([str(packages), str(ROOT / "src")])}


@pytest.mark.extended
def test_planning_verifying_and_ranking_need_no_torch_and_planning_writes_nothing(trained, without_torch):
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": without_torch["PYTHONPATH"]}
        command = [*without_torch["python"], *arguments]
        return subprocess.run(command, cwd=trained.folder, env=environment, capture_output=True, text=True)

    assert "No module named 'torch'" in python("-c", "import torch").stderr
    trained.runs["new"] = GRPO | {"reward": trained.function("return 1")}
    with (trained.folder / "reward.py").open("a") as file:
        file.write("import torch\n")
    file, before = trained.file, snapshot(trained.folder)

    stages = json.loads(python("-m", "tuneproof", "plan", file, "--json").stdout)["stages"]
    assert snapshot(trained.folder) == before
    # The lock stands in for the missing packages, and gives the same fingerprints.
    assert [stage["fingerprint"] for stage in stages] == [
        stage.recipe.fingerprint for stage in expand(file, trained.results).stages()
    ]
    assert {stage["run"] for stage in stages if stage["state"] == "todo"} == {"new"}

    before = snapshot(trained.results)
    dry = snakemake(trained, "-n", **without_torch)
    assert dry.returncode == 0, dry.stderr
    assert trained.stage("train", "new").folder.name in dry.stdout
    assert re.search(r"^train +1$", dry.stdout, re.MULTILINE)
    for command in (["verify", "results"], ["leaderboard", "--check"], ["run", file, "-n"]):
        assert python("-m", "tuneproof", *command).returncode == 0
    assert snapshot(trained.results) == before


def test_a_profiles_device_holds_for_tuneproof_run(project, tmp_path):
    (tmp_path / "profile.yaml").write_text("configfile: site.yaml\n")
    shutil.copy(ROOT / "profiles" / "slurm" / "site.yaml", tmp_path)
    project.config.update(device="auto", sampler="vllm", runs={"sft": SFT})
    result = project.command("-n", "--profile", tmp_path)
    assert result.returncode == 0 and "gpu=1" in result.stdout, result.stderr


@pytest.mark.extended
def test_all_cores_are_those_of_a_containers_quota(project):
    quota = 'mount -t tmpfs none /sys/fs/cgroup && echo 100000 100000 > /sys/fs/cgroup/cpu.max && exec "$@"'
    container = ("unshare", "--map-root-user", "--mount", "sh", "-c", quota, "sh", sys.executable)
    for flags, cores in {(): 1, ("--cores", "3"): 3}.items():
        result = snakemake(project, "-n", *flags, python=container)
        assert result.returncode == 0, result.stderr
        assert max(map(int, re.findall(r"threads: (\d+)", result.stdout)), default=1) == cores


def test_a_dry_run_does_not_make_the_results_folder(project):
    assert snakemake(project, "-n").returncode == 0
    assert not project.results.exists()


@pytest.mark.extended
def test_two_commands_at_once_train_each_stage_once(project):
    project.runs.update(RUNS)
    slowly = """
def _run(stage, progress, *more, run=_run):
    __import__("time").sleep(3 * LOCK_WAIT_SECONDS * (stage.recipe.kind == "train"))
    run(stage, progress, *more)
"""
    commands = [project.start(inject={"in": "tuneproof.workers.runner", "run": slowly}) for _ in range(2)]
    results = [finished(process) for process in commands]
    assert [result.returncode for result in results] == [0, 0], "".join(result.stderr for result in results)
    progress = "".join(result.stderr for result in results)
    assert [progress.count(f"[train colours/{run} seed 0] step 1/") for run in RUNS] == [1, 1, 1]
    assert "waiting for another process" in progress
    assert results[0].stdout == results[1].stdout
    assert [run["verdict"] for run in verify(project.results)[1]] == ["proved"] * 3
    assert len(list((project.published / "records").iterdir())) == 4


@pytest.mark.extended
def test_after_a_crash_plain_snakemake_still_publishes_the_other_runs(warm):
    warm.runs.update(broken=GRPO | {"reward": warm.function("raise KeyError('oops')")}, short=SFT | {"steps": 2})
    result = snakemake(warm)
    assert result.returncode == 2
    assert "KeyError: 'oops' (line 4)" in result.stderr
    board = json.loads((warm.published / "leaderboard.json").read_text())
    assert ({row["run"] for row in board["rows"]}, board["unfinished"][0]["run"]) == (
        {"base", "sft", "short"},
        "broken",
    )


@pytest.mark.extended
def test_a_generated_task_runs_end_to_end(project):
    source = {"generator": "chain_sum", "size": 30, "options": {"max_terms": 2}}
    project.config["tasks"] = {"sums": {"train": source, "grader": "number", "max_new_tokens": 3}}
    project.runs["sft"] = SFT
    result = project.command()
    assert result.returncode == 0, result.stderr
    assert "[data sums/train] 24 examples" in result.stderr


@pytest.mark.extended
def test_with_the_model_cached_no_network_is_needed(project, model, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--tiny", "1" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_HUB_OFFLINE")
    project.config.update(model="someone/tiny", runs={"sft": SFT})
    result = snakemake(project, python=(*LOOPBACK_ONLY, sys.executable))
    assert result.returncode == 0, result.stderr
    assert [run["verdict"] for run in verify(project.results)[1]] == ["proved"]


def test_the_scheduler_wakes_only_when_a_job_ends(project):
    project.runs["sft"] = SFT | {"steps": 1}
    result = snakemake(project, "--verbose")
    jobs = int(re.search(r"total +(\d+)", result.stderr)[1])
    assert result.returncode == 0 and 0 < result.stderr.count("Waiting for running jobs") <= 2 * jobs
