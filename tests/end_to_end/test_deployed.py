"""Real Apptainer, Slurm and Nix, as .ci/run sets them up."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import product

import certifi
import numpy as np
import pytest
import yaml

import chain
import racing
from cards import install_torch, plug_in
from chat_server import serve_chat
from harness import GRPO, LOOPBACK_ONLY, ROOT, RUNS, SFT, Project, finished, snakemake, verify
from tuneproof.runtime import images, locks
from tuneproof.runtime.containers import own_image
from tuneproof.stages.job import Job
from tuneproof.storage import file_digest

pytestmark = pytest.mark.deployed
JOB_FILES = ".snakemake/tuneproof/*/[et]*-colours-*.json"
REWARD_THAT_TRIES_THE_ENVIRONMENT = """
import os, ssl

def score(completion, answer):
    if "APPTAINER_CONTAINER" in os.environ:
        assert os.environ["A_KEY"] == "/is/no/path" and not {"CC", "XDG_CACHE_HOME"} & os.environ.keys()
        assert ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"]).get_ca_certs()
    return completion == answer
"""


def environments(project):
    records = (json.loads(path.read_text()) for path in (project.published / "records").iterdir())
    return {cost["environment"] for record in records for cost in record["cost"].values()}


def test_plain_snakemake_builds_the_image_and_trains_in_it_as_outside(tmp_path, model):
    (tmp_path / "elsewhere, too").mkdir()
    (tmp_path / "elsewhere, too" / "reward.py").write_text(REWARD_THAT_TRIES_THE_ENVIRONMENT)
    outside, inside = (Project(tmp_path / name / "demo", model) for name in ("outside", "with spaces and é"))
    for project in (outside, inside):
        project.runs.update(RUNS, grpo=GRPO | {"reward": "../../elsewhere, too/reward.py:score"})
    outside.run()
    locks.root().mkdir(parents=True, exist_ok=True)
    inside.config["container"] = "auto"
    with tempfile.TemporaryDirectory(dir=locks.root()) as unseen:  # The image mounts nothing there.
        host = {"CC": shutil.copy("/bin/true", unseen), "SSL_CERT_FILE": shutil.copy(certifi.where(), unseen)}
        host |= {"XDG_CACHE_HOME": unseen, "TUNEPROOF_ENVS": str(locks.root()), "A_KEY": "/is/no/path"}
        result = snakemake(inside, **host)
    assert result.returncode == 0, result.stderr
    assert environments(inside) == {f"image sha256:{file_digest(own_image('trl').file)}"}
    assert [run["verdict"] for run in verify(inside.results)[1]] == ["proved"] * 3
    for run in RUNS:
        np.testing.assert_equal(inside.adapter(run), outside.adapter(run))


@pytest.mark.parametrize("start", [Project.command, snakemake])
def test_an_image_that_cannot_be_built_gives_way_only_if_it_was_not_demanded(project, tmp_path, monkeypatch, start):
    (tmp_path / "nothing.tar").touch()
    monkeypatch.setenv("TUNEPROOF_BASE_IMAGE", f"docker-archive:{tmp_path}/nothing.tar")
    monkeypatch.setenv("TUNEPROOF_ENVS", str(tmp_path / "envs"))
    project.config["container"] = "auto"
    demanded = start(project, "--profile", ROOT / "profiles" / "apptainer")
    assert demanded.returncode and "error: the image for trl could not be made" in demanded.stderr
    assert not list(project.results.glob("stages/eval-*"))
    shutil.rmtree(tmp_path / "envs")
    result = start(project)
    assert result.returncode == 0 and "warning: the image for trl could not be made" in result.stderr, result.stderr
    assert environments(project) == {"virtual environment"}


def slurm_jobs(project, *flags):
    listing = subprocess.check_output(["squeue", "--noheader", "--format=%i|%k|%T|%Z", *flags], text=True)
    return [job[:3] for line in listing.splitlines() if (job := line.split("|"))[3] == str(project.folder)]


def slurm_profile(folder, without=(), threads=1, **changes):
    profile = shutil.copytree(ROOT / "profiles" / "slurm", folder / "slurm")
    settings = yaml.safe_load((profile / "profile.yaml").read_text()) | changes
    settings |= {"slurm-init-seconds-before-status-checks": 3, "seconds-between-status-checks": 3}
    (profile / "profile.yaml").write_text(yaml.safe_dump({key: settings[key] for key in settings.keys() - without}))
    site = yaml.safe_load((profile / "site.yaml").read_text()) | {"threads": threads}
    (profile / "site.yaml").write_text(yaml.safe_dump(site))
    return profile


def requests_of(project):
    """What each job has asked Slurm for, by its run."""
    listing = subprocess.check_output(["scontrol", "--oneliner", "show", "job"], text=True).splitlines()
    jobs = [dict(re.findall(r"(\S+?)=(\S+)", line)) for line in listing if f"WorkDir={project.folder} " in line]
    return [(re.search(r"colours.([a-z]+).seed", job["Comment"])[1], job) for job in jobs]


def test_a_cluster_is_planned_from_its_profile_and_only_jobs_with_a_model_ask_for_cards(project, tmp_path, monkeypatch):
    """The jobs with cards wait in a partition that starts none. The others run."""
    plug_in(tmp_path, monkeypatch, ["15360 MiB"], capability="7.5")
    (tmp_path / "bin" / "sacctmgr").write_text("#!/bin/sh\necho lab\n")  # Without accounting, any account will do.
    (tmp_path / "bin" / "sacctmgr").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(install_torch(tmp_path / "packages", "13.0")), prepend=os.pathsep)
    monkeypatch.setenv(locks.FOLDER_VARIABLE, str(tmp_path / "envs"))
    (environment := locks.python_of("verl-cuda").parents[1]).mkdir(parents=True)
    (environment / locks.READY).touch()
    on_cards = {rule: {"slurm_partition": "held", "slurm_account": "lab"} for rule in ("train", "prove_and_evaluate")}
    profile = slurm_profile(tmp_path, {"software-deployment-method"}, threads=2, **{"set-resources": on_cards})
    project.config["device"] = "auto"
    project.task.update(validation_size=12, baseline="majority", grader=project.function("return completion == answer"))
    project.runs.update(sweep=SFT | {"learning_rate": [1e-4, 1e-2]}, wide=SFT | {"backend": "verl", "gpus": 4})
    with serve_chat() as server:
        project.runs["served"] = {"method": "prompt", "model": server.table()}
        wrong = ["--default-resources", "slurm_account=nobody"]
        refused = project.command("--profile", profile, *wrong, prefix=["timeout", "--signal=KILL", "120"])
        assert refused.returncode == 2 and "error: slurm_account: Slurm does not confirm 'nobody'" in refused.stderr
        assert not requests_of(project) and not list(project.results.glob("stages/data-*"))

        process = project.start("--profile", profile)
        try:
            while process.poll() is None and not (
                Counter(job["JobState"] for _, job in requests_of(project)) >= Counter(COMPLETED=2, PENDING=4)
            ):
                assert "FAILED" not in {job["JobState"] for _, job in requests_of(project)}
                time.sleep(1)
            assert process.poll() is None, finished(process).stderr
            jobs = requests_of(project)
            stages = [stage for file in project.folder.glob(JOB_FILES) for stage in Job.read(file).stages]
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            subprocess.run(["scancel", "--partition=held"], check=True)
    assert {(stage.runtime.device, stage.runtime.precision) for stage in stages if stage.runtime} == {("cuda", "bf16")}
    asked = [(run, job["Partition"], job.get("TresPerJob", "0")[-1], job["NumCPUs"]) for run, job in jobs]
    assert sorted(asked) == [
        ("base", "held", "1", "2"),
        ("majority", "main", "0", "2"),
        ("served", "main", "0", "2"),
        ("sweep", "held", "1", "2"),
        ("sweep", "held", "1", "2"),
        ("wide", "held", "4", "8"),
    ]
    limits = {run: (job["MinMemoryNode"], job["TimeLimit"]) for run, job in jobs}
    assert (limits["majority"], limits["wide"]) == (("8000M", "02:00:00"), ("80000M", "00:31:00"))

    command = [sys.executable, "-m", "tuneproof", "status", project.file, "--profile", profile, "--json"]
    shown = json.loads(subprocess.check_output(command, cwd=project.folder))["stages"]
    assert {stage["path"] for stage in shown} >= {str(stage.folder) for stage in stages}
    assert {stage["run"] for stage in shown if (stage["kind"], stage["state"]) == ("eval", "done")} == {
        "majority",
        "served",
    }


def test_a_chain_of_two_sweeps_and_a_gate_submits_no_idle_job(project, tmp_path):
    expected = chain.outcome(chain.set_up(project).copy(tmp_path / "alone" / "demo").run())
    result = project.command("--profile", slurm_profile(tmp_path, without={"software-deployment-method"}))
    assert result.returncode == 0, result.stderr
    chain.assert_no_job_was_idle(project)
    assert chain.published_outcome(project) == expected
    submitted = slurm_jobs(project, "--states=all")
    rules = Counter(re.match(r"rule_(\w+?)_wildcards", comment)[1] for _, comment, _ in submitted)
    assert rules == {"train": 3, "prove_and_evaluate": 1, "evaluate_without_a_card": 1, "gate": 1}
    assert {state for *_, state in submitted} == {"COMPLETED"}


def test_a_race_on_slurm_makes_the_choices_that_it_makes_here(project, tmp_path):
    racing.with_budget(project, "80s", sft={"method": "sft"})
    with racing.even_pace():
        expected = project.copy(tmp_path / "alone" / "demo").run()
    profile = slurm_profile(tmp_path, without={"software-deployment-method"})
    result = project.command("--profile", profile, inject=racing.AT_AN_EVEN_PACE)
    assert result.returncode == 0, result.stderr
    assert racing.race_of(project) == expected.races[0].race and "of 1m20s spent" in result.stderr
    assert {state for *_, state in slurm_jobs(project, "--states=all")} == {"COMPLETED"}
    assert verify(project.results)[0] == 0 and (project.published / "tuned.toml").exists()


@pytest.mark.parametrize(
    "signals",
    [
        pytest.param({"before": signal.SIGTERM, "after": signal.SIGKILL}, id="SIGTERM first"),
        pytest.param({"before": signal.SIGKILL, "after": signal.SIGTERM}, id="swapped", marks=pytest.mark.slow),
    ],
)
def test_on_slurm_the_chain_survives_a_signal_before_and_after_each_decision(project, tmp_path, signals):
    expected = chain.outcome(chain.set_up(project).copy(tmp_path / "alone" / "demo").run())
    flags = ["--profile", slurm_profile(tmp_path, without={"software-deployment-method"})]
    for decision, (moment, number) in product(chain.DECISIONS, signals.items()):
        process = project.start(*flags, inject=chain.signal_at(decision, moment, number))
        (project.folder / "command.pid").write_text(str(process.pid))
        result = finished(process)
        assert result.returncode == (143 if number == signal.SIGTERM else -9), result.stderr
        assert (decision in project.todo()) == (moment == "before")
    result = project.command(*flags)
    assert result.returncode == 0, result.stderr
    assert chain.published_outcome(project) == expected and verify(project.results)[0] == 0


def test_a_job_that_slurm_cancels_is_submitted_again_and_resumes(project, tmp_path):
    profile = slurm_profile(tmp_path)
    gate = project.folder / "cancelled"
    waiting = f"time.sleep(0 if os.path.exists({str(gate)!r}) else 0.05)\nreturn random.random()"
    run = {"steps": 30, "save_every": 2, "reward": project.function(waiting), "mask_truncated": False}
    project.config.update(container="auto", runs={"grpo": GRPO | run | {"start_from": "base"}})
    images.create(own_image("trl"), print)
    events, process = project.stage("train", "grpo").folder / "events.jsonl", project.start("--profile", profile)
    while process.poll() is None and not (events.exists() and len(events.read_bytes().splitlines()) >= 3):
        time.sleep(0.2)
    assert process.poll() is None, finished(process).stderr
    subprocess.run(["scancel", *(job for job, rule, _ in slurm_jobs(project) if "train" in rule)], check=True)
    gate.touch()
    result = finished(process)
    assert result.returncode == 0, result.stderr
    states = [state for _, rule, state in sorted(slurm_jobs(project, "--states=all")) if "rule_train" in rule]
    assert sorted(states) == ["CANCELLED", "COMPLETED"]
    assert "resuming after step" in (events.parent / "log.txt").read_text()
    assert [(step.step, step.applied) for step in project.steps("grpo")] == [(n, True) for n in range(1, 31)]
    assert [run["verdict"] for run in verify(project.results)[1]] == ["proved"]
    assert all(place.startswith("image sha256:") for place in environments(project))


def test_the_flake_evaluates(tmp_path):
    for name in ("flake.nix", "flake.lock"):
        shutil.copy(ROOT / name, tmp_path)
    offline = ["--offline", "--option", "substituters", "", "--option", "flake-registry", ""]
    nix = [*LOOPBACK_ONLY, "nix", "--extra-experimental-features", "nix-command flakes", *offline]
    nix += ["--store", tmp_path.with_name("nix-store"), "--option", "build-users-group", ""]
    stub = ["--override-input", "nixpkgs", f"path:{shutil.copytree(ROOT / 'tests/nixpkgs-stub', tmp_path / 'stub')}"]

    def run(*arguments):
        result = subprocess.run([*nix, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run("flake", "check", "--no-build", *stub)
    assert run("eval", "--raw", ".#apps.x86_64-linux.default.program", *stub).endswith("/bin/tuneproof-run")
    # Without the stub: the lock must be current, or Nix would want to write it.
    locks = json.loads(run("flake", "metadata", "--json", "--no-update-lock-file"))["locks"]
    assert locks == json.loads((ROOT / "flake.lock").read_text())


@pytest.mark.slow
def test_the_verl_image(warm):
    images.create(own_image("trl"), print)
    images.create(image := own_image("verl"), print)
    warm.config["container"] = "apptainer"
    warm.runs.update(sft=SFT, grpo=GRPO | {"backend": "verl"})
    # Without a user namespace, in which Apptainer would need more of the host.
    result = warm.command(prefix=[word for word in LOOPBACK_ONLY if word != "--map-root-user"])
    assert result.returncode == 0, result.stderr
    assert warm.stage("train", "grpo").receipt().cost.environment == f"image sha256:{file_digest(image.file)}"
