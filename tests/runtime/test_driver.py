"""What `doctor`, planning and `make setup` make of a machine's cards and driver, with a stand-in nvidia-smi."""

import subprocess
import sys
import sysconfig

import pytest

from cards import install_torch, plug_in
from harness import ROOT, SFT, invoke
from tuneproof.errors import InputError
from tuneproof.runtime import devices, driver, locks

OLD = {"driver": "570.133.20", "cuda": "12.8"}


@pytest.fixture
def on_gpu(project, tmp_path, monkeypatch):
    monkeypatch.setenv(locks.FOLDER_VARIABLE, str(tmp_path / "envs"))
    project.config.update(device="cuda", sampler="transformers")
    return project


def test_an_old_driver_is_refused_with_a_remedy(on_gpu, tmp_path, monkeypatch, model):
    plug_in(tmp_path, monkeypatch, **OLD)
    with pytest.raises(InputError, match=r"device: .* CUDA 13, .* driver 580 or newer, .* has 570\. Update the driver"):
        on_gpu.plan()
    report = invoke("doctor", "--model", model).stdout
    assert "--  driver      570, or a card, is too old" in report
    assert "envs/verl-cuda.lock is built for CUDA 13" in report
    on_gpu.config["device"] = "cpu"
    assert on_gpu.plan().pending()


@pytest.mark.parametrize("machine", [{}, OLD | {"cuda": "13.0"}, None], ids=["new", "forward compatible", "login node"])
def test_other_machines_pass(on_gpu, tmp_path, monkeypatch, model, machine):
    plug_in(tmp_path, monkeypatch, **machine or {})
    if machine is None:
        (tmp_path / "bin" / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    assert on_gpu.plan().pending()
    report = invoke("doctor", "--model", model).stdout
    assert ("is new enough" in report) == ("1 GPUs of at least 24.0 GiB" in report) == (machine is not None)


def test_the_need_is_that_of_the_torch_which_the_stage_uses(on_gpu, tmp_path, monkeypatch):
    plug_in(tmp_path, monkeypatch, **OLD)
    monkeypatch.setattr(sys, "path", [str(install_torch(tmp_path / "own", "12.8")), *sys.path])
    assert driver.driver_problem(None) is None
    on_gpu.runs["sft"] = SFT | {"backend": "verl"}
    with pytest.raises(InputError, match=r"the torch of envs/verl-cuda\.lock is built for CUDA 13"):
        on_gpu.plan()
    install_torch(locks.python_of("verl-cuda").parents[1] / "lib" / "python3" / "site-packages", "12.6")
    assert on_gpu.plan().pending()
    plug_in(tmp_path, monkeypatch, driver="470.57.02", cuda="11.4")
    assert "the installed torch is built for CUDA 12, which needs NVIDIA driver 525" in driver.driver_problem(None)


def test_an_old_driver_keeps_a_stage_out_of_the_image_and_on_the_users_own_torch(on_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("tuneproof.planning.placement.placer.has_apptainer", lambda: True)
    monkeypatch.setattr(sys, "path", [str(install_torch(tmp_path / "own", "12.8")), *sys.path])
    on_gpu.config["container"], on_gpu.runs["sft"] = "auto", SFT
    plug_in(tmp_path, monkeypatch)
    assert on_gpu.stage("train", "sft").image
    plug_in(tmp_path, monkeypatch, **OLD)
    assert "too old" in on_gpu.stage("train", "sft").placement.why_no_image


def test_a_card_that_cuda_13_dropped_is_refused_unless_torch_is_built_for_12(on_gpu, tmp_path, monkeypatch):
    plug_in(tmp_path, monkeypatch, capability="7.0")
    with pytest.raises(InputError, match=r"device: .* CUDA 13, .* capability 7\.5 or more, and one here has 7\.0"):
        on_gpu.plan()
    monkeypatch.setattr(sys, "path", [str(install_torch(tmp_path / "own", "12.6")), *sys.path])
    assert driver.driver_problem(None) is None


@pytest.mark.parametrize(("visible", "counts"), [("1", False), ("GPU-1a", False), ("0,1", True), ("MIG-3f", True)])
def test_an_old_card_counts_only_if_it_may_be_visible(tmp_path, monkeypatch, visible, counts):
    plug_in(tmp_path, monkeypatch, ["8192 MiB", "81559 MiB"], capability=["6.1", "9.0"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.choose_device("auto", "auto") == ("cuda", "fp32" if counts else "bf16")
    assert bool(driver.driver_problem("trl-cuda", in_image=True)) == counts


def test_beside_a_card_doctor_looks_for_what_triton_compiles_with(tmp_path, monkeypatch, model):
    plug_in(tmp_path, monkeypatch)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sysconfig.get_config_vars(), "installed_base", str(tmp_path))
    assert "--  compiler    Triton finds no C compiler" in invoke("doctor", "--model", model).stdout
    monkeypatch.setenv("CC", "my-cc")
    assert "--  compiler    Triton finds no Python.h" in invoke("doctor", "--model", model).stdout
    (headers := tmp_path / "include" / f"python{sysconfig.get_python_version()}").mkdir(parents=True)
    (headers / "Python.h").touch()
    assert "ok  compiler    my-cc and" in invoke("doctor", "--model", model).stdout


@pytest.mark.parametrize(
    ("visible", "mebibytes"),
    [("0", 81559), ("0,1", 24564), ("GPU-1a", 24564), ("2", None), ("MIG-3f", None), ("", None)],
)
def test_the_smallest_visible_card_counts(tmp_path, monkeypatch, visible, mebibytes):
    plug_in(tmp_path, monkeypatch, ["81559 MiB", "24564 MiB", "[N/A]"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.card_bytes() == (mebibytes and mebibytes * 2**20)


def test_setup_installs_vllm_only_beside_a_card(tmp_path, monkeypatch):
    def installation(*variables):
        command = ["make", "--dry-run", "--always-make", "setup", *variables]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    plug_in(tmp_path, monkeypatch)
    assert "--no-deps --requirement envs/setup-cuda.lock --editable ." in installation()
    assert "envs/trl.lock --editable '.[trl,nf4," in installation("LOCK=trl")
    (tmp_path / "bin" / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    assert "envs/trl.lock --editable '.[trl,nf4," in installation()
