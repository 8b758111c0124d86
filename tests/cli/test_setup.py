"""What `tuneproof setup` builds. The real builds take minutes, so the deployed and verl tiers make those."""

import sys

import pytest

from harness import invoke
from tuneproof.errors import InputError
from tuneproof.runtime import locks
from tuneproof.runtime.containers import BASE_VARIABLE, base_image, own_image
from tuneproof.runtime.images import NotMade


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(locks.FOLDER_VARIABLE, str(tmp_path / "envs"))


@pytest.fixture
def failing_builders(tmp_path):
    (tmp_path / "apptainer").write_text("#!/bin/sh\necho no room\nexit 1\n")
    (tmp_path / "apptainer").chmod(0o755)


def built_environment(name):
    folder = locks.python_of(name).parents[1]
    folder.mkdir(parents=True)
    (folder / locks.READY).touch()
    return str(folder)


def printed(*arguments):
    return invoke("setup", *arguments).stdout.splitlines()


def test_a_bad_name_is_refused_before_anything_is_built():
    with pytest.raises(InputError, match=r"no 'vllm'.*trl, trl-cuda, verl, verl-cuda"):
        invoke("setup", "trl", "vllm")
    assert not locks.root().exists()


def test_without_names_it_takes_what_this_machine_lacks():
    verl = built_environment("verl")
    assert printed() == [verl]  # trl is installed beside tuneproof.


def test_a_name_gets_both_kinds_or_the_one_asked_for(failing_builders):
    environment, image = built_environment("trl-cuda"), own_image("trl-cuda").file
    image.touch()
    assert printed("trl-cuda") == [str(image), environment]
    assert printed("trl-cuda", "--only", "images") == [str(image)]
    assert printed("trl-cuda", "--only", "environments") == [environment]


def test_images_are_refused_without_apptainer():
    with pytest.raises(InputError, match=r"needs Apptainer.*conda-forge"):
        invoke("setup", "--only", "images")


def test_a_failed_build_names_its_log(failing_builders):
    with pytest.raises(NotMade, match=r"See .*\.log"):
        invoke("setup", "trl")
    assert own_image("trl").file.with_suffix(".log").read_text() == "no room\n"


@pytest.mark.parametrize(
    ("base", "prefix"),
    [
        ("mirror.example:5000/debian:12", "docker://"),
        ("debian:12", "docker://"),
        ("docker://debian:12", ""),
        ("docker-daemon:mine:1", ""),
        ("oci-archive:base.tar", ""),
        ("./base.sif", ""),
    ],
)
def test_a_base_image_is_named_as_for_docker_or_as_for_apptainer(monkeypatch, base, prefix):
    monkeypatch.setenv(BASE_VARIABLE, base)
    assert base_image() == prefix + base


def test_an_environment_for_another_python_is_an_error_only_if_it_was_named(monkeypatch):
    monkeypatch.setitem(locks.NEWEST_PYTHON, "verl", (3, sys.version_info.minor - 1))
    assert "or older" in invoke("setup").stderr
    with pytest.raises(InputError, match="or older"):
        invoke("setup", "verl")
