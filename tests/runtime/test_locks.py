"""The locks hold on Python 3.11, 3.12 and 3.13."""

import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging import markers
from packaging.requirements import Requirement

from harness import ROOT
from tuneproof.errors import InputError
from tuneproof.runtime import locks, software

PYTHONS = ["3.11", "3.12", "3.13"]
PACKAGE = ["pyproject.toml", "--extra=nf4", "--extra=slurm", "--extra=dev"]
SOURCES = {
    "trl": [*PACKAGE, "--extra=trl", "envs/trl.in"],
    "setup-cuda": [*PACKAGE, "--extra=vllm", "envs/trl-cuda.in"],
    **{name: [f"envs/{name}.in"] for name in ("trl-cuda", "verl", "verl-cuda")},
}
LEFT_TO_TORCH = ("nvidia-", "cuda-", "triton")


def as_python(version):
    return {"python_version": version, "python_full_version": f"{version}.0"}


@pytest.mark.parametrize(
    ("python", "setuptools", "has_orjson"), [("3.11", "84", True), ("3.12", "80", True), ("3.13", "80", False)]
)
def test_a_pin_counts_only_where_its_marker_holds(monkeypatch, python, setuptools, has_orjson):
    evaluate = markers.Marker.evaluate
    monkeypatch.setattr(markers.Marker, "evaluate", lambda marker: evaluate(marker, as_python(python)))
    monkeypatch.setattr(software, "_locked_versions", software._locked_versions.__wrapped__)
    assert software.versions(["setuptools"], "trl-cuda")["setuptools"].startswith(f"{setuptools}.")
    assert software.has("orjson", "verl-cuda") == has_orjson


def test_a_box_with_a_card_gets_the_snakemake_and_the_plugins_that_are_tested():
    tested = {name: version for name, version in software._locked_versions("trl").items() if "snakemake" in name}
    assert "snakemake-executor-plugin-slurm" in tested and software.versions(tested, "setup-cuda") == tested


def test_a_python_that_verl_does_not_exist_for_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(locks.FOLDER_VARIABLE, str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"needs Python 3\.12 or older"):
        patch.setattr(sys, "version_info", (3, 13, 0))
        assert locks.python_problem("trl-cuda") is None
        locks.create("verl", print)


def resolved(lock, python):
    """What uv would install under the lock, by name. It reads the packages' metadata, and installs nothing."""
    target = [f"--python-version={python}", "--python-platform=x86_64-manylinux_2_34"]
    command = [shutil.which("uv") or "uv", "pip", "compile", "--quiet", "--format=pylock.toml", *target]
    command += ["--project=envs"] if lock.endswith("cuda") else []
    result = subprocess.run(
        [*command, f"-c=envs/{lock}.lock", *SOURCES[lock]], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return {package["name"]: package for package in tomllib.loads(result.stdout)["packages"]}


@pytest.mark.slow
@pytest.mark.parametrize("lock", SOURCES)
def test_a_lock_pins_all_that_each_python_needs_and_needs_no_more_compiling(lock):
    """uv overlooks a package's upper bound on Python, such as verl's, so `NEWEST_PYTHON` states that one."""
    pins = list(map(Requirement, (ROOT / "envs" / f"{lock}.lock").read_text().splitlines()))
    without_wheels = {}
    for python in PYTHONS:
        if tuple(map(int, python.split("."))) <= locks.NEWEST_PYTHON.get(lock, (4,)):
            packages = resolved(lock, python)
            pinned = {pin.name for pin in pins if not pin.marker or pin.marker.evaluate(as_python(python))}
            unpinned = packages.keys() - pinned
            left_out = "flashinfer-" if lock.endswith("cuda") else LEFT_TO_TORCH
            assert {name for name in unpinned if not name.startswith(left_out)} == set()
            without_wheels[python] = {name for name, package in packages.items() if not package.get("wheels")}
    print(lock, without_wheels)
    assert all(names <= without_wheels["3.11"] for names in without_wheels.values())
