"""However a run is cut short, the same command finishes it as if nothing had happened."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest

from harness import GRPO, OPD, SFT, Project, verify
from tuneproof.workers.training import checkpoints, event_log
from tuneproof.workers.training.plan import schedule

# 72 rows at 12 a step: the first epoch ends with step 6.
LONG = {"steps": 10, "batch_size": 12, "save_every": 2, "weight_decay": 0.01}
RUNS = {"sft": SFT | LONG, "grpo": GRPO | LONG | {"kl_coef": 0.05}, "opd": OPD | LONG}
ONE_CORE = ("--cores", "1")


class Cut(BaseException):
    pass


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("whole") / "demo", model)
    project.runs.update({f"long_{name}": run for name, run in RUNS.items()}, sft=SFT)
    assert project.run().rejected == []
    return project


def with_run(warm, method, **settings):
    warm.runs["run"] = RUNS[method] | settings
    return warm


def assert_same(project, uninterrupted, method):
    other = f"long_{method}"
    resumed, whole = project.adapter("run"), uninterrupted.adapter(other)
    assert max(np.abs(resumed[key] - whole[key]).max() for key in whole) <= 1e-6
    assert project.evidence("run") == uninterrupted.evidence(other)
    timeless = [
        [step.model_copy(update={"seconds": 0, "work_seconds": 0}) for step in log]
        for log in (project.steps("run"), uninterrupted.steps(other))
    ]
    assert timeless[0] == timeless[1]
    assert project.verdict("run").outcome == "proved"
    assert not (project.stage("train", "run").folder / "checkpoints").exists()


def cut_after(project, monkeypatch, number):
    add = event_log.EventLog.add

    def add_and_cut(self, step):
        add(self, step)
        if step.step == number:
            raise Cut

    with monkeypatch.context() as patch, pytest.raises(Cut):
        patch.setattr(event_log.EventLog, "add", add_and_cut)
        project.run()
    return project.stage("train", "run").folder


@pytest.mark.parametrize("method", RUNS)
def test_resuming_before_on_and_after_the_epochs_end(warm, uninterrupted, monkeypatch, method):
    for number in (1, 5, 7, 10):
        cut_after(with_run(warm, method), monkeypatch, number)
    warm.run()
    assert [line for line in warm.heard.lines if "resuming" in line] == [f"resuming after step {n}" for n in (4, 6, 8)]
    assert_same(warm, uninterrupted, method)


@pytest.mark.parametrize("method", RUNS)
def test_resuming_stock_trl(warm, monkeypatch, tmp_path, method):
    whole = with_run(warm, method, fast_path=False, steps=4).copy(tmp_path / "whole")
    whole.runs[f"long_{method}"] = whole.runs.pop("run")
    whole.run()
    cut_after(warm, monkeypatch, 3)
    warm.run()
    assert "resuming after step 2" in warm.heard.lines
    assert_same(warm, whole, method)


@pytest.mark.extended
def test_resuming_a_run_that_resamples_flat_groups(warm, monkeypatch, tmp_path):
    whole = with_run(warm, "grpo", resample_flat=True, steps=4, batch_size=4, group_size=3).copy(tmp_path / "whole")
    whole.runs["long_grpo"] = whole.runs.pop("run")
    whole.run()
    assert all(step.discarded_groups for step in whole.steps("long_grpo"))
    cut_after(warm, monkeypatch, 3)
    warm.run()
    assert "resuming after step 2" in warm.heard.lines
    assert_same(warm, whole, "grpo")


def edit_seal(**fields):
    def edit(checkpoint):
        (checkpoint / "seal.json").write_text(json.dumps(json.loads((checkpoint / "seal.json").read_text()) | fields))

    return edit


@pytest.mark.parametrize(
    "damage",
    [
        lambda checkpoint: os.truncate(checkpoint / "optimizer.pt", 1000),
        lambda checkpoint: (checkpoint / "adapter_model.safetensors").unlink(),
        lambda checkpoint: (checkpoint / "seal.json").unlink(),
        lambda checkpoint: os.truncate(log := checkpoint.parents[1] / "events.jsonl", log.stat().st_size * 3 // 4),
        edit_seal(format=0),
        edit_seal(step=True),
        edit_seal(step=-6),
    ],
    ids=["truncated", "file gone", "unsealed", "log cut", "older format", "boolean count", "negative count"],
)
def test_a_damaged_checkpoint_is_passed_over_for_the_last_good_one(warm, uninterrupted, monkeypatch, damage):
    damage(cut_after(with_run(warm, "sft"), monkeypatch, 7) / "checkpoints" / "checkpoint-6")
    warm.run()
    told = [line for line in warm.heard.lines if line.startswith(("passing", "resuming"))]
    assert told[0].startswith("passing over checkpoint-6: ")
    assert told[1:] == ["resuming after step 4"]
    assert_same(warm, uninterrupted, "sft")


def test_a_resume_that_repeats_data_is_rejected(warm, monkeypatch):
    cut_after(with_run(warm, "sft"), monkeypatch, 7)
    monkeypatch.setattr("transformers.Trainer.get_resumed_dataloader", lambda self, loader, steps: loader)
    assert warm.codes("run") == {"wrong_examples"}


def test_each_epoch_has_every_example_once_in_a_new_order():
    order, passed_over = schedule(10, 25, seed=3, fits=lambda index: index != 4)
    assert (len(order), passed_over) == (25, 1)
    assert sorted(order[:9]) == sorted(order[9:18]) == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert order[:9] != order[9:18]
    assert checkpoints.step_seed(0, 1) != checkpoints.step_seed(1, 0)


def at_step(number, action):
    return {"on": r"events\.jsonl$", "nth": number, "do": action}


def assert_recovers(project, uninterrupted, method, step):
    assert "train sft" not in project.todo(), "a finished stage was lost"
    result = project.command(*ONE_CORE)
    assert result.returncode == 0, result.stderr
    assert f"resuming after step {step}" in result.stderr
    assert_same(project, uninterrupted, method)
    assert verify(project.results)[0] == 0


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=pytest.mark.extended if name == "grpo" else pytest.mark.slow) for name in RUNS]
)
def test_kill_9_in_the_first_epoch_during_a_checkpoint_and_in_the_second_epoch(warm, uninterrupted, method):
    mid_checkpoint = {"on": r"checkpoint-6/trainer_state\.json$", "do": "kill everything"}
    results = [
        with_run(warm, method).command(*ONE_CORE, inject=inject)
        for inject in (at_step(4, "kill everything"), mid_checkpoint, at_step(6, "kill everything"))
    ]
    assert [result.returncode for result in results] == [-signal.SIGKILL] * 3
    assert "resuming after step 2" in results[1].stderr
    assert "passing over checkpoint-6" in results[2].stderr
    assert_recovers(warm, uninterrupted, method, step=8)


@pytest.mark.extended
@pytest.mark.parametrize(("action", "code"), [("press ctrl-c", 130), ("terminate the command", 143)])
def test_a_signal_saves_the_running_step_and_starts_nothing_new(warm, uninterrupted, action, code):
    result = with_run(warm, "grpo", save_every=100).command(*ONE_CORE, inject=at_step(3, action))
    assert result.returncode == code, result.stderr
    assert "error: train colours/run seed 0: it was interrupted" in result.stderr
    assert "Traceback" not in result.stderr
    assert_recovers(warm, uninterrupted, "grpo", step=3)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("action", "message"),
    [("kill the worker", "most likely for lack of memory"), ("ask for too much memory", "ran out of memory")],
)
def test_a_worker_that_runs_out_of_memory(warm, uninterrupted, action, message):
    result = with_run(warm, "opd").command(*ONE_CORE, inject=at_step(5, action))
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Error in rule" not in result.stderr
    assert "Traceback" not in result.stderr
    assert_recovers(warm, uninterrupted, "opd", step=4)


@pytest.mark.extended
def test_a_reward_that_hangs(warm, uninterrupted):
    hang = "score.calls = getattr(score, 'calls', 0) + 1\nwhile score.calls > 96 * 5 and os.path.exists('down'): pass"
    (warm.folder / "down").touch()
    warm.task.update(time_limit=2, reward=warm.function(f"{hang}\nreturn completion.strip() == answer"))
    result = with_run(warm, "grpo").command(*ONE_CORE)
    assert result.returncode == 2
    assert "reward.py:score gave no result within 2 s" in result.stderr.splitlines()[-1]
    (warm.folder / "down").unlink()
    assert_recovers(warm, uninterrupted, "grpo", step=4)


@pytest.mark.extended
def test_a_full_disk(warm, uninterrupted):
    """On a real file system of 32 MB, mounted in a namespace of the test's own."""
    script = (
        'mv results kept && mkdir results && mount -t tmpfs -o size=32m none results && cp -a kept/. results && "$@"; '
        "code=$?; rm -r results/filler kept; cp -a results kept; "
        "umount results; rmdir results; mv kept results; exit $code"
    )
    subprocess.run(["unshare", "--map-root-user", "--mount", "true"], check=True)
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    result = with_run(warm, "sft").command(*ONE_CORE, prefix=prefix, inject=at_step(6, "fill the disk"))
    assert result.returncode == 1
    assert any(line.startswith("error: train") and "is full. Make room" in line for line in result.stderr.splitlines())
    assert "Traceback" not in result.stderr
    assert_recovers(warm, uninterrupted, "sft", step=4)


@pytest.mark.extended
@pytest.mark.parametrize("moment", ["snakemake.dag", "tuneproof.workers.stages.data"])
def test_a_full_disk_that_holds_snakemakes_files_too_gives_one_message(project, tmp_path, moment):
    (small := tmp_path / "small").mkdir()
    script = f'mount -t tmpfs -o size=8m none {small} && cp -a . {small} && cd {small} && "$@"'
    fill = {"in": moment, "run": f"__import__('os').system('head -c 9000000 /dev/zero >> {small}/filler 2>/dev/null')"}
    project.runs.update(sft=SFT)
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    result = project.command(*ONE_CORE, prefix=prefix, inject=fill)
    assert result.returncode == 1
    assert result.stderr.count("is full. Make room") == 1 and "Traceback" not in result.stderr, result.stderr
