"""`tuneproof status`, before, during and after a start."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

from harness import GRPO, SFT, finished, invoke, snapshot, status
from tuneproof.stages.attempts import is_running
from tuneproof.workers.runner import run_stage


def states(project):
    return {name: stage["state"] for name, stage in status(project).items()}


def test_it_tells_done_rejected_blocked_and_waiting_apart_and_writes_nothing(warm):
    warm.runs.update(flat=GRPO | {"reward": warm.function("return 1.0"), "steps": 2})
    warm.run()
    warm.runs.update(child=SFT | {"start_from": "flat"}, later=SFT | {"steps": 2})
    file, before = warm.file, snapshot(warm.results)
    trainings = {name: state for name, state in states(warm).items() if name.startswith("train")}
    assert trainings == {
        "train sft": "done",
        "train flat": "rejected",
        "train child": "blocked",
        "train later": "waiting",
    }
    assert "waiting  train colours/later seed 0\n" in invoke("status", file, "--results", warm.results).stdout
    assert snapshot(warm.results) == before


def test_before_any_run_it_makes_no_folder(project):
    assert set(states(project).values()) == {"waiting"}
    assert not project.results.exists()


def test_a_worker_does_not_take_a_probe_for_another_worker(project):
    stage = project.stage("data", "test")
    run_stage(stage, project.heard)
    with is_running(stage.folder) as is_taken:
        assert not is_taken
        (worker := threading.Thread(target=run_stage, args=(stage, project.heard))).start()
        time.sleep(0.1)
    worker.join()
    assert not [line for line in project.heard.lines if "waiting" in line]


@pytest.mark.extended
def test_a_model_that_cannot_be_fetched_shows_as_a_failure(project):
    project.config["model"] = "nobody/nothing@" + "0" * 40
    assert project.command().returncode == 2
    stage = status(project)["eval base"]
    assert stage["state"] == "failed" and stage["message"].startswith("model 'nobody/nothing@000")


@pytest.mark.extended
def test_a_training_runs_is_killed_fails_and_is_done(warm):
    body = "while os.path.exists('hang'): time.sleep(0.1)\nif os.path.exists('fail'): raise KeyError('oops')"
    warm.runs["new"] = GRPO | {"reward": warm.function(f"{body}\nreturn random.random()"), "steps": 2}
    training, process = warm.stage("train", "new"), warm.start()
    while process.poll() is None and not (training.folder / "log.txt").exists():
        time.sleep(0.05)
    (warm.folder / "hang").touch()
    try:
        assert (states(warm)["train new"], states(warm)["eval new"]) == ("running", "waiting")
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        (warm.folder / "hang").unlink()
        finished(process)
    stage = status(warm)["train new"]
    assert stage["state"] == "failed" and "the worker was killed" in stage["message"]

    process = warm.start()
    assert process.stderr.readline().startswith("demo: 1 run in 3 stages to do.")
    (warm.folder / "fail").touch()  # Planning has tried the reward by now.
    assert finished(process).returncode == 2
    stage = status(warm)["train new"]
    assert stage["state"] == "failed" and "KeyError: 'oops'" in stage["message"]
    assert "oops" in Path(stage["log"]).read_text()
    table = invoke("status", warm.file, "--results", warm.results).stdout
    assert stage["message"] in table and stage["log"] in table

    (warm.folder / "fail").unlink()
    assert warm.command().returncode == 0
    assert set(states(warm).values()) == {"done"}
