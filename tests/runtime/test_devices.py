"""Sharing GPUs, with ids that stand for none."""

import os
import subprocess
import sys
from itertools import combinations

from harness import SFT
from tuneproof.planning.jobs import threads_per_stage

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


def test_as_many_stages_run_at_once_as_there_are_cards(project, monkeypatch):
    project.config["device"], project.runs["sft"] = "cuda", SFT
    for cards, threads in [("0", 16), ("0,1", 8), ("0,1,2", 5)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
        assert threads_per_stage(project.plan(), 16) == threads
