"""Which stages planning puts in an image. Only the presence of Apptainer matters here, so it is never run."""

import shlex

import pytest

from harness import GRPO, SFT, invoke
from tuneproof.config.site import Site
from tuneproof.errors import InputError
from tuneproof.planning.planner import expand
from tuneproof.runtime.containers import failure_mark
from tuneproof.workers.runner import run_stage
from tuneproof.workflow.mounts import apptainer_arguments


@pytest.fixture
def install(tmp_path, monkeypatch, project):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TUNEPROOF_ENVS", str(tmp_path))
    project.config.update(container="auto", runs={"sft": SFT, "grpo": GRPO})
    return lambda *programs: [(tmp_path / name).touch(0o755) for name in programs]


def contained(plan):
    return {(stage.recipe.kind, stage.label.run) for stage in plan.stages() if stage.image}


def test_every_stage_that_loads_a_model_goes_in_the_image_and_is_keyed_by_it(project, install, monkeypatch):
    def fingerprints():
        return {stage.recipe.fingerprint for stage in project.plan().stages() if stage.recipe.kind != "data"}

    outside = fingerprints()
    assert project.stage("train", "sft").placement.why_no_image == "Apptainer is not installed"
    install("apptainer")
    assert len(contained(project.plan())) == len(outside) and not outside & (inside := fingerprints())
    monkeypatch.setenv("TUNEPROOF_BASE_IMAGE", "registry.example/another")
    assert not fingerprints() & inside
    failure_mark(project.stage("train", "sft").image).touch()
    assert fingerprints() == outside


def test_a_named_image_is_keyed_by_its_content(project, install):
    install("apptainer")
    found = []
    for name, content in [("a.sif", "one"), ("b.sif", "one"), ("b.sif", "two")]:
        (project.folder / name).write_text(content)
        project.config["container_images"] = {"trl": name}
        found.append(project.stage("train", "sft").recipe.fingerprint)
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(("package", "is_contained"), [("numpy", True), ("json", True), ("hypothesis", False)])
def test_auto_leaves_code_on_the_host_if_the_image_lacks_its_packages(project, install, package, is_contained):
    install("apptainer")
    project.runs["grpo"] = GRPO | {"reward": project.function(f"import {package}\nreturn 1")}
    assert (("train", "grpo") in contained(project.plan())) == is_contained
    assert {("train", "sft"), ("eval", "grpo")} <= contained(project.plan())
    project.config["container"] = "apptainer"
    assert ("train", "grpo") in contained(project.plan())


def test_a_demanded_image_never_gives_way_to_the_host(project, install):
    demanding = Site(demands_images=True)
    with pytest.raises(InputError, match=r"container: .*Install Apptainer"):
        expand(project.file, project.results, demanding)
    install("apptainer")
    with pytest.raises(InputError, match="planned for an image, but was started outside it"):
        run_stage(project.stage("train", "sft"), project.heard)
    project.config["container"] = "none"
    with pytest.raises(InputError, match="the profile demands an image"):
        expand(project.file, project.results, demanding)


@pytest.mark.parametrize(("own", "expected"), [("auto", "trl-cuda"), ("cpu", "trl")])
def test_a_profile_says_what_auto_means_on_the_compute_nodes(project, install, own, expected):
    install("apptainer")
    project.config["device"] = own
    stages = expand(project.file, project.results, Site(device="cuda")).stages()
    assert {stage.image.lock for stage in stages if stage.image} == {expected}


def test_the_doctor_gives_a_remedy_for_each_lack(install, model):
    assert "-c conda-forge apptainer" in invoke("doctor", "--model", model).stdout
    install("apptainer")
    report = invoke("doctor", "--model", model).stdout
    assert "ok  trl         trl 1.20.0" in report and f"is in {model}" in report
    for remedy in ("nvidia-smi", "tuneproof setup verl", "tuneproof setup trl", "login node"):
        assert remedy in report
    assert "Check the name, the network" in invoke("doctor", "--model", "nobody/nothing").stdout


def test_an_image_is_shown_code_that_lies_above_the_working_folder(project, install, monkeypatch):
    install("apptainer")
    project.runs["grpo"] = GRPO | {"reward": project.function("return 1")}
    stages = [stage for stage in project.plan().stages() if stage.image]
    (project.folder / "below").mkdir()
    monkeypatch.chdir(project.folder / "below")
    file, words = project.folder / "reward.py", shlex.split(apptainer_arguments(stages))
    assert f"type=bind,src={file},dst={file},ro" in words and "--nv" not in words
