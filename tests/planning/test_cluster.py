"""Planning for a cluster, from a copy of the shipped profile, on a login node with a stand-in card. Nothing is run."""

import json
import re
import shutil
import sys

import pytest
import yaml

from cards import install_torch, on_the_hub, plug_in
from harness import GRPO, ROOT, SFT, invoke
from tuneproof.errors import InputError
from tuneproof.workflow import profiles
from tuneproof.workflow.profiles import read_profile, require_slurm
from tuneproof.workflow.rounds import Rounds

HOSTED = {"url": "http://127.0.0.1:1/v1", "model": "large", "api": "chat"}


@pytest.fixture
def profile(tmp_path):
    """Writes the profile with further keys for site.yaml, and further `lines`. It demands no images."""

    def profile(lines="", **keys):
        folder = shutil.copytree(ROOT / "profiles" / "slurm", tmp_path / "slurm", dirs_exist_ok=True)
        text = (folder / "profile.yaml").read_text()
        (folder / "profile.yaml").write_text(text.replace("software-deployment-method: apptainer\n", "") + lines)
        (folder / "site.yaml").write_text(yaml.safe_dump(yaml.safe_load((folder / "site.yaml").read_text()) | keys))
        return str(folder)

    return profile


@pytest.fixture
def cluster(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEPROOF_ENVS", str(tmp_path / "envs"))
    monkeypatch.setattr("tuneproof.config.site.installed_cuda", lambda: None)
    project.config.update(device="auto", runs={"sft": dict(SFT), "grpo": dict(GRPO)})
    return project


def rounds_of(project, profile):
    return Rounds(project.file, project.results, read_profile(profile).site)


def jobs_of(project, profile):
    return {stage.label.run: job for job in reversed(rounds_of(project, profile).next()) for stage in job.stages}


def shown(command, project, profile):
    output = invoke(command, project.file, "--results", project.results, "--profile", profile, "--json").stdout
    return json.loads(output)["stages"]


@pytest.mark.parametrize(
    "login_node",
    [{"capability": "7.5"}, {"capability": "7.0", "driver": "470.57.02", "cuda": "11.4"}, None],
    ids=["T4", "V100", "broken driver"],
)
def test_the_login_nodes_card_decides_nothing(cluster, profile, tmp_path, monkeypatch, login_node):
    expected = rounds_of(cluster, profile()).plan.stages()
    plug_in(tmp_path, monkeypatch, ["1024 MiB"], **login_node or {})
    if login_node is None:
        (tmp_path / "bin" / "nvidia-smi").write_text("#!/bin/sh\nexit 18\n")
    assert rounds_of(cluster, profile()).plan.stages() == expected
    assert {(stage.runtime.precision, stage.venv) for stage in expected if stage.runtime} == {("bf16", "trl-cuda")}
    assert {stage.runtime.sampler for stage in expected if stage.runtime and stage.label.run == "grpo"} == {"vllm"}
    for command in ("plan", "status"):
        assert [line["path"] for line in shown(command, cluster, profile())] == [str(s.folder) for s in expected]
    report = invoke("doctor", "--model", cluster.config["model"], "--profile", profile(card_gib=80)).stdout
    assert "GPUs of 80.0 GiB, in bf16" in report and "trl-cuda" in report and "driver" not in report


def test_the_profile_states_the_card_and_the_precision(cluster, profile, tmp_path, monkeypatch):
    def runtime(**keys):
        runtime = jobs_of(cluster, profile(**keys))["grpo"].stages[0].runtime
        return runtime.device, runtime.precision, runtime.sampler

    plug_in(tmp_path, monkeypatch, ["143771 MiB"], capability="9.0")
    assert runtime(precision="fp32") == ("cuda", "fp32", "transformers")
    cluster.config["model"] = on_the_hub(tmp_path, monkeypatch, "8B")
    assert (runtime(card_gib=24), runtime(card_gib=80)) == (("cuda", "bf16", "transformers"), ("cuda", "bf16", "vllm"))
    for card, fits in {None: None, 12: False, 80: True}.items():
        assert {line["fit"]["fits"] for line in shown("plan", cluster, profile(card_gib=card)) if line["fit"]} == {fits}
    cluster.config["device"] = "cpu"
    assert runtime() == ("cpu", "fp32", "transformers")


def test_jobs_use_the_login_nodes_trainers_only_if_those_have_cuda(cluster, profile, tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(sys, "path", [str(install_torch(tmp_path / "own", "12.6")), *sys.path])
    assert {stage.venv for stage in rounds_of(cluster, profile()).plan.stages()} == {None}


def test_a_named_image_keeps_vllm(cluster, profile, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "apptainer").touch(0o755)
    (cluster.folder / "trl-cuda.sif").write_text("an image")
    cluster.config.update(container="auto", container_images={"trl": "trl-cuda.sif"})
    stage = jobs_of(cluster, profile())["grpo"].stages[0]
    assert (stage.image.file.name, stage.runtime.sampler) == ("trl-cuda.sif", "vllm")


def test_each_job_asks_for_what_its_stages_need(cluster, profile, tmp_path, monkeypatch):
    small = jobs_of(cluster, profile())["sft"]
    cluster.config["model"] = on_the_hub(tmp_path, monkeypatch, "8B")
    cluster.task["baseline"] = "majority"
    cluster.runs.update(wide=SFT | {"backend": "verl", "gpus": 4}, long=SFT | {"steps": 50_000})
    cluster.runs["served"] = {"method": "prompt", "model": HOSTED}
    jobs = jobs_of(cluster, profile(max_hours=24))
    asked = {run: (jobs[run].gpus, jobs[run].threads) for run in ("majority", "served", "base", "sft", "wide")}
    assert asked == {"majority": (0, 2), "served": (0, 2), "base": (1, 8), "sft": (1, 8), "wide": (4, 32)}
    assert jobs["served"].memory_mb < small.memory_mb < jobs["sft"].memory_mb < jobs["wide"].memory_mb / 3
    assert jobs["majority"].minutes == 30 < jobs["sft"].minutes < 40 < 120 <= jobs["served"].minutes
    first = jobs["long"].minutes
    assert 3 * jobs["sft"].minutes < first < 12 * 60
    assert [jobs["long"].minutes_for(attempt) for attempt in (1, 2, 9)] == [first, 2 * first, 24 * 60]


def test_if_the_nodes_reach_no_server_the_login_node_calls_it(cluster, profile):
    offline = profile(nodes_reach_servers=False)
    cluster.task["grader"] = cluster.function("return completion == answer")
    cluster.runs["served"] = {"method": "prompt", "model": HOSTED}
    assert jobs_of(cluster, offline)["served"].rule == "call_from_the_login_node"
    cluster.runs["grpo"]["reward"] = {"judge": HOSTED, "rubric": "Is it the colour?"}
    with pytest.raises(InputError, match=r"train colours/grpo seed 0: .*calls a server.*`nodes_reach_servers`"):
        rounds_of(cluster, offline)
    assert {jobs_of(cluster, profile())[run].rule for run in ("served", "reward judge")} == {"evaluate_without_a_card"}


RELEASED = "set-threads:\n  train: 8\nset-resources:\n  train:\n    mem_mb: 64000\n    runtime: 480\n"


@pytest.mark.extended
def test_snakemake_hands_on_the_requests_unless_the_profile_or_a_flag_overrules_them(cluster, profile):
    def asked(*flags):
        result = cluster.command("-n", *flags)
        assert result.returncode == 0, result.stderr
        [job] = re.findall(r"rule train:.*?resources:.*?\n", result.stdout, re.DOTALL)
        assert ("rule call_from_the_login_node" in result.stdout) == ("nodes_reach_servers=False" in flags)
        return [int(re.search(rf"\b{key}\W+(\d+)", job)[1]) for key in ("threads", "gpu", "mem_mb", "runtime")]

    cluster.config["runs"] = {"wide": SFT | {"backend": "verl", "gpus": 4}}
    cluster.runs["served"] = {"method": "prompt", "model": HOSTED}
    assert asked("--profile", profile(threads=100)) == [400, 4, 80_000, 31]
    assert asked("--profile", profile(), "--cores", "6", "--config", "nodes_reach_servers=False")[0] == 6
    assert asked("--profile", profile(RELEASED, precision=None, threads=None)) == [8, 4, 64_000, 480]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"card_gb": 80}, "unknown key 'card_gb'. Did you mean 'card_gib'"),
        ({"card_gib": "80GB"}, "card_gib: got '80GB'"),
        ({"precision": "fp16"}, "precision: got 'fp16'.*'bf16'"),
        ({"device": "auto"}, "device: .*the profile does not say"),
        ({"lines": "set-threads: [\n"}, "--profile: Snakemake does not take it"),
        ({"lines": "jbos: 3\n"}, "--profile: .*jbos"),
    ],
)
def test_a_slip_in_the_profile_is_named(cluster, profile, keys, complaint):
    with pytest.raises(InputError, match=complaint):
        shown("plan", cluster, profile(**keys))


def test_a_folder_without_a_profile_is_named(cluster):
    with pytest.raises(InputError, match=r"--profile: .* holds no profile\.yaml"):
        shown("status", cluster, cluster.folder)


def test_a_wrong_account_and_an_old_executor_are_refused(profile, tmp_path, monkeypatch):
    def check(account):
        require_slurm(read_profile(profile(f"set-resources:\n  train:\n    slurm_account: {account}\n")).flags)

    (tmp_path / "sacctmgr").write_text("#!/bin/sh\necho lab-1\necho 42\n")
    (tmp_path / "sacctmgr").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for account in ("lab-1", "42", "\"'42'\"", "$ACCOUNT"):
        check(account)
    with pytest.raises(InputError, match=r"slurm_account: .*'lab-2'.*Available accounts: .*lab-1"):
        check("lab-2")
    monkeypatch.setattr(profiles, "installed_version", lambda name: "2.6.1")
    with pytest.raises(InputError, match=r"2\.6\.1 can hang.*2\.8\.0 or later"):
        check("lab-1")
