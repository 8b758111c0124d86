"""Real Snakemake on a plan that grows: its checkpoints, its workers' processes, and signals at each decision."""

import json
import re
import signal
import subprocess
import sys
from collections import Counter

import pytest

import chain
from harness import GRPO, SFT, snakemake, verify
from tuneproof.stages.job import Job
from tuneproof.stages.scores import REPRODUCTIONS, SCORES
from tuneproof.stages.scratch import Scratch
from tuneproof.workflow.rounds import Rounds

LIST_ATTEMPTS = """
import json, os
from pathlib import Path

def _run(stage, progress, *more, run=_run):
    name, attempts = f"{stage.recipe.kind} {stage.label.run}", Path("attempts.jsonl")
    is_first = not attempts.exists() or name not in attempts.read_text()
    if not (dies := is_first and name == DIES):
        run(stage, progress, *more)
    libraries = [library for library in ("bitsandbytes", "wandb") if sys.modules.get(library)]
    with attempts.open("a") as file:
        print(json.dumps([name, os.getpid(), os.getppid(), libraries]), file=file)
    if dies:
        os.kill(os.getpid(), 9)
"""


def listing_attempts(dies=None):
    """An order to list each attempt at a stage with its process, and to kill the first attempt at the stage `dies`."""
    return {"in": "tuneproof.workers.runner", "run": f"DIES = {dies!r}\n{LIST_ATTEMPTS}"}


def attempts(project):
    return [json.loads(line) for line in (project.folder / "attempts.jsonl").read_text().splitlines()]


def stored(project, run):
    evaluation = project.stage("eval", run).folder
    files = [evaluation / SCORES, evaluation / REPRODUCTIONS]
    return [project.evidence(run), project.verdict(run), *(file.read_text() for file in files)]


@pytest.mark.extended
def test_a_chain_of_two_sweeps_and_a_gate_runs_in_one_snakemake_with_no_idle_job(project, tmp_path):
    expected = chain.outcome(chain.set_up(project).copy(tmp_path / "alone" / "demo").run())
    result = snakemake(project, "--verbose")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Building DAG of jobs") == 1
    chain.assert_no_job_was_idle(project)
    assert chain.published_outcome(project) == expected


@pytest.mark.extended
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)], ids=["SIGTERM", "kill -9"])
def test_the_chain_survives_a_signal_before_and_after_each_decision(project, tmp_path, number, code):
    expected = chain.outcome(chain.set_up(project).copy(tmp_path / "alone" / "demo").run())
    progress = ""
    for decision in chain.DECISIONS:
        for moment in ("before", "after"):
            result = project.command(inject=chain.signal_at(decision, moment, number))
            assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
            assert (decision in project.todo()) == (moment == "before")
            progress += result.stderr
    result = project.command()
    assert result.returncode == 0, result.stderr
    assert chain.published_outcome(project) == expected and verify(project.results)[0] == 0
    proofs = Counter(re.findall(r"\[(prove .*)\] proved", progress + result.stderr))
    assert list(proofs.values()) == [1] * 5


@pytest.mark.extended
def test_a_job_that_fails_is_not_started_again_by_a_later_round(warm):
    warm.task["validation_size"] = 12
    warm.runs.update(swept=SFT | {"steps": [1, 2]}, broken=GRPO | {"reward": warm.function("raise KeyError('oops')")})
    warm.runs.update(child=SFT | {"start_from": "swept", "steps": [1, 2]})
    warm.runs["broken"]["start_from"] = "base"
    result = warm.command()
    assert result.returncode == 2 and result.stderr.count("[train colours/broken seed 0] stopped") == 1, result.stderr
    assert warm.todo() == {"train broken", "prove broken", "eval broken"}


@pytest.mark.extended
def test_a_proof_has_another_process_than_its_training_and_a_killed_stage_costs_only_what_needs_it(warm, tmp_path):
    warm.runs.update(killed=SFT | {"steps": 1}, grpo=GRPO | {"steps": 3})
    warm.runs["child"] = SFT | {"steps": 2, "start_from": "killed"}
    (alone := warm.copy(tmp_path / "alone")).run()
    result = warm.command(inject=listing_attempts(dies="prove killed"))
    assert result.returncode == 1 and "error: prove colours/killed seed 0: the worker was killed" in result.stderr
    names, processes, parents, libraries = zip(*attempts(warm), strict=True)
    assert names == ("train killed", "prove killed", "train grpo", "prove grpo", "eval grpo")
    assert len(set(parents)) == 1 and len(set(processes)) == 4 and processes[3] == processes[4]
    assert not any(libraries)
    assert stored(warm, "grpo") == stored(alone, "grpo")


@pytest.mark.extended
def test_one_process_evaluates_several_adapters_each_with_its_own_probe(trained):
    before = {run: stored(trained, run) for run in ("sft", "grpo", "opd")}
    for run in before:
        (trained.stage("eval", run).folder / "receipt.json").unlink()
    assert trained.command(inject=listing_attempts()).returncode == 0
    names, processes, *_ = zip(*attempts(trained), strict=True)
    assert names == ("eval sft", "eval grpo", "eval opd") and len(set(processes)) == 1
    assert {run: stored(trained, run) for run in before} == before


@pytest.mark.extended
def test_a_crash_after_a_trainings_receipt_costs_nothing(project):
    project.runs["sft"] = SFT
    crash = """
def _run(stage, progress, *more, run=_run):
    run(stage, progress, *more)
    if stage.recipe.kind == "train":
        __import__("atexit").register(os.kill, os.getpid(), 9)
"""
    result = project.command(inject={"in": "tuneproof.workers.runner", "run": crash})
    assert (result.returncode, project.todo()) == (0, set()), result.stderr


@pytest.mark.extended
def test_a_job_that_no_signal_reaches_saves_its_step_once_the_start_is_stopped(project, tmp_path):
    project.runs["sft"] = SFT | {"steps": 5000}
    project.run(kinds=("data",))
    scratch, train = Scratch(tmp_path), project.stage("train", "sft")
    Job(stages=[train]).write(scratch.job_file("train"))
    command = [sys.executable, "-m", "tuneproof.workers", scratch.job_file("train")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        next(line for line in worker.stderr if "step" in line)
        scratch.stop()
        assert "interrupted" in worker.stderr.read()
    assert train.state() == "todo" and any((train.folder / "checkpoints").iterdir())


@pytest.mark.extended
def test_a_stage_that_no_round_planned_is_a_failure(project):
    project.runs["sft"] = SFT
    forgetful = "Rounds.next = lambda self, jobs=Rounds.next: [job for job in jobs(self) if job.rule != 'train']"
    result = project.command(inject={"in": "tuneproof.workflow.rounds", "run": forgetful})
    assert result.returncode == 1 and "it became due" in result.stderr


def test_no_stage_begins_once_the_start_is_stopped(project, tmp_path):
    scratch, before = Scratch(tmp_path), project.todo()
    Rounds(project.file, project.results).next()[0].write(scratch.job_file("data"))
    scratch.stop()
    command = [sys.executable, "-m", "tuneproof.workers", scratch.job_file("data")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "interrupted" in result.stderr and project.todo() == before


def test_a_gate_gets_the_resources_of_an_evaluation_and_a_baseline_asks_for_no_card(project):
    project.task["baseline"] = "majority"
    project.config.update(device="cuda", sampler="transformers")
    project.runs["grpo"] = GRPO | {"start_from": "base", "gate": True}
    dry = snakemake(project, "-n", "--set-resources", "prove_and_evaluate:mem_mb=123")
    resources = dict(re.findall(r"^(?:rule|checkpoint) (\w+):\n(?:    .*\n)*?    resources: (.*)", dry.stdout, re.M))
    assert resources.keys() > {"gate", "prove_and_evaluate", "evaluate_without_a_card"}, dry.stderr
    assert all(re.search("gpu=1.*mem_mb=123,", resources[rule]) for rule in ("gate", "prove_and_evaluate"))
    assert "gpu" not in resources["evaluate_without_a_card"]


SIGTERM_BETWEEN_JOBS = """
import os, signal

def _finish_jobs(self, finish=JobScheduler._finish_jobs):
    is_between = any(job.name == "data" for job in self._tofinish)
    finish(self)
    if is_between:
        os.kill(os.getpid() if ALONE else os.getppid(), signal.SIGTERM)
        __import__("time").sleep(1)

JobScheduler._finish_jobs = _finish_jobs
"""


@pytest.mark.extended
@pytest.mark.parametrize("snakemake_alone", [False, True])
def test_sigterm_between_two_jobs_ends_the_run_and_starts_no_other(project, snakemake_alone):
    order = {"in": "snakemake.scheduling.job_scheduler", "run": f"ALONE = {snakemake_alone}\n{SIGTERM_BETWEEN_JOBS}"}
    result = project.command("--cores", "1", inject=order, prefix=["timeout", "--foreground", "--signal=KILL", "90"])
    assert result.returncode == (1 if snakemake_alone else 143), result.stderr
    assert "Traceback" not in result.stderr
    assert "data test" not in project.todo() and "eval base" in project.todo()


@pytest.mark.extended
def test_with_several_seeds_each_winner_trains_in_the_round_after_its_choice(project):
    project.config["seeds"] = [0, 1]
    result = chain.set_up(project).command()
    assert result.returncode == 0, result.stderr
    assert chain.published_outcome(project) and (project.todo(), verify(project.results)[0]) == (set(), 0)
    proved = re.findall(r"\[prove colours/(\w+).* seed (\d+)\] proved", result.stderr)
    tuned = {(run, "1001"): 2 for run in ("sft", "more")}
    assert Counter(proved) == tuned | {(run, seed): 1 for run in ("sft", "more", "grpo") for seed in "01"}
