"""Finding and sharing GPUs, with a stand-in nvidia-smi and ids that stand for none."""

import os
import subprocess
import sys
from itertools import combinations

import pytest

from cards import plug_in
from harness import SFT
from tuneproof.errors import InputError
from tuneproof.planning.jobs import threads_per_stage
from tuneproof.runtime import devices

HOLDER = """
import os, time
from tuneproof.runtime.devices import lease_gpus
lease_gpus(1, lambda text: None)
start = time.time()
time.sleep(1.5)
print(os.environ["CUDA_VISIBLE_DEVICES"], start, time.time())
"""


def test_workers_never_hold_the_same_card_at_once():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "4,7", "SLURM_JOB_ID": f"test-{os.getpid()}"}
    command = [sys.executable, "-c", HOLDER]
    workers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    held = [
        (card, float(start), float(end)) for card, start, end in (worker.communicate()[0].split() for worker in workers)
    ]
    together = [(a[0], b[0]) for a, b in combinations(held, 2) if a[1] < b[2] and b[1] < a[2]]
    assert together and all({first, second} == {"4", "7"} for first, second in together)


@pytest.fixture
def lease(tmp_path, monkeypatch):
    """Leases in this process, on three cards with so many MiB in use. Returns the cards, and what was said."""
    monkeypatch.setattr(devices, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(devices, "_held", {})
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_JOB_ID": f"test-{os.getpid()}-{tmp_path.name}"})

    def lease(used, count=1, visible="0,1,2"):
        plug_in(tmp_path, monkeypatch, ["1000 MiB"] * 3, used=used)
        os.environ["CUDA_VISIBLE_DEVICES"], said = visible, []
        devices.lease_gpus(count, said.append)
        return os.environ["CUDA_VISIBLE_DEVICES"], said

    return lease


@pytest.mark.parametrize(
    ("count", "visible", "expected"), [(1, "0,1,2", "2"), (2, "0,1,2", "2,1"), (1, "GPU-0a,GPU-1a", "GPU-1a")]
)
def test_a_lease_passes_over_a_card_that_a_colleague_has_filled(lease, count, visible, expected):
    assert lease([900, 100, 0], count, visible) == (expected, [])
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_it_waits_for_another_workers_card_and_not_for_a_colleagues(lease, monkeypatch):
    assert lease([900, 800, 0]) == ("2", [])
    other_worker, looks = devices._held.pop("2"), []

    def look(ids):
        looks.append(ids)
        if len(looks) == 3 * devices.LOOKS_BEFORE_SHARING:
            other_worker.release()  # Its memory is given back a little later.
        return {"0": 0.9, "1": 0.8, "2": 0.95 * (len(looks) < 3 * devices.LOOKS_BEFORE_SHARING + 3)}

    monkeypatch.setattr(devices, "_shares_in_use", look)
    assert lease([900, 800, 950]) == ("2", ["waiting for a free GPU"])


def test_if_others_use_every_card_it_takes_the_emptiest_and_says_so(lease):
    cards, said = lease([900, 400, 700])
    assert cards == "1" and "other programs use 40% of GPU 1" in said[-1]


MISMATCH = "echo Failed to initialize NVML: Driver/library version mismatch; exit 18"
NO_DRIVER = "echo It cannot communicate with the NVIDIA driver; exit 9"


@pytest.mark.parametrize(
    ("script", "vendor", "complaint"),
    [
        (MISMATCH, "0x10de", "version mismatch"),
        (NO_DRIVER, "0x10de", "cannot communicate"),
        ("echo [N/A]", "0x10de", "N/A"),
        (NO_DRIVER, "0x8086", None),
        ("echo It could not find libnvidia-ml.so; exit 12", "0x8086", None),
        ("echo No devices were found; exit 6", "0x8086", None),
    ],
)
def test_auto_is_the_cpu_only_if_there_is_no_card(project, tmp_path, monkeypatch, script, vendor, complaint):
    plug_in(tmp_path, monkeypatch)
    (tmp_path / "bin" / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (slot := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (slot / "vendor").write_text(f"{vendor}\n")
    monkeypatch.setattr(devices, "PCI_DEVICES", slot.parent)
    assert [devices.choose_device(named, "auto")[0] for named in ("cpu", "cuda")] == ["cpu", "cuda"]
    project.config["device"] = "auto"
    if complaint:
        with pytest.raises(InputError, match=f"device: .*nvidia-smi says .*{complaint}.* set `device`"):
            project.plan()
    else:
        assert project.stage("eval", "base").runtime.device == "cpu"


def test_as_many_stages_run_at_once_as_there_are_cards(project, monkeypatch):
    project.config["device"], project.runs["sft"] = "cuda", SFT
    for cards, threads in [("0", 16), ("0,1", 8), ("0,1,2", 5)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
        assert threads_per_stage(project.plan(), 16) == threads
