"""A worker goes on with short jobs that are ready, and that changes neither a result nor what a failure costs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import GRPO, SFT, injection, verify
from tuneproof.stages.backlog import BACKLOG, Backlog
from tuneproof.stages.scores import REPRODUCTIONS, SCORES
from tuneproof.stages.stage import read_stage
from tuneproof.stages.stopping import mark_stopped
from tuneproof.workflow.launch import Launch, plan_to_run

LIST_ATTEMPTS = """
import json

def _run(stage, progress, run=_run):
    name, attempts = f"{stage.recipe.kind} {stage.label.run}", Path("attempts.jsonl")
    is_first = not attempts.exists() or name not in attempts.read_text()
    if not (dies := is_first and name == DIES):
        run(stage, progress)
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


def prepared(project):
    """A launch with its job files and its backlog, as Snakemake's jobs find them."""
    launch = Launch(plan_to_run(project.file, project.results), project.folder / "scratch")
    for name, stage in launch.pending.items():
        stage.write(Path(launch.recipe_file(name)))
    launch.save_backlog()
    return launch, Backlog.read(launch.scratch / BACKLOG).jobs


def title(job):
    stages = list(map(read_stage, job.job_files))
    return f"{' and '.join(stage.recipe.kind for stage in stages)} {stages[0].label.run}"


def stored(project, run):
    evaluation = project.stage("eval", run).folder
    files = [evaluation / SCORES, evaluation / REPRODUCTIONS]
    return [project.evidence(run), project.verdict(run), *(file.read_text() for file in files)]


def test_the_backlog_has_the_jobs_whose_time_can_be_told_and_what_each_waits_for(project):
    project.runs.update(sft=SFT, grpo=GRPO, long=SFT | {"steps": 10**5, "batch_size": 64})
    project.runs["own"] = GRPO | {"reward": project.function("return 1")}
    launch, jobs = prepared(project)
    jobs = {title(job): job for job in jobs}
    proofs = {f"prove and eval {run}" for run in project.runs}
    assert jobs.keys() == {"eval base", "train sft", "train grpo", "train long", *proofs}
    assert jobs["train sft"].seconds < 5 < 30 < jobs["train long"].seconds
    assert launch.finish_mark(project.stage("eval", "sft").folder.name) in jobs["train grpo"].after


@pytest.mark.extended
def test_each_job_is_a_child_of_one_worker_and_one_that_is_killed_is_left_to_snakemake(warm, tmp_path):
    warm.runs.update(grpo=GRPO | {"steps": 3}, short=SFT | {"steps": 2, "start_from": "grpo"})
    (alone := warm.copy(tmp_path / "alone")).run()
    result = warm.command("--cores", "1", inject=listing_attempts(dies="prove short"))
    assert result.returncode == 0, result.stderr
    names, processes, parents, libraries = zip(*attempts(warm), strict=True)
    assert names == ("train grpo", "prove grpo", "eval grpo", "train short", "prove short", "prove short", "eval short")
    assert len(set(parents[:5])) == 1 and parents[5] != parents[4]
    assert len(set(processes)) == 5 and processes[1] == processes[2]
    assert not any(libraries)
    assert all(stored(warm, run) == stored(alone, run) for run in ("grpo", "short"))
    assert verify(warm.results)[0] == 0
    (log,) = (warm.folder / ".snakemake" / "log").glob("*/colours/short/seed-0/train-*.log")
    assert "[train colours/short seed 0] step 2/2" in log.read_text()


@pytest.mark.extended
def test_one_process_evaluates_several_adapters_each_with_its_own_probe(trained):
    before = {run: stored(trained, run) for run in ("sft", "grpo", "opd")}
    for run in ("base", *before):
        shutil.rmtree(trained.stage("eval", run).folder)
    trained.runs["new"] = SFT | {"steps": 2}
    launch, jobs = prepared(trained)
    jobs = {title(job): job for job in jobs}
    own = jobs.pop("eval sft")  # An evaluation that is not known to be short forks no children, as on a card.
    jobs["eval base"] = jobs["eval base"].model_copy(update={"seconds": 31})
    Backlog(jobs=list(jobs.values())).write(launch.scratch / BACKLOG)

    command = [sys.executable, "-m", "tuneproof.workers", *own.job_files, "--then", launch.scratch / BACKLOG]
    subprocess.run(command, cwd=trained.folder, env=os.environ | injection(listing_attempts()), check=True)
    names, processes, *_ = zip(*attempts(trained), strict=True)
    assert names == ("eval sft", "eval grpo", "eval opd") and len(set(processes)) == 1
    assert {run: stored(trained, run) for run in before} == before
    assert trained.todo() == {"eval base", "train new", "prove new", "eval new"}


def test_no_stage_begins_once_the_start_is_stopped(project):
    launch, _ = prepared(project)
    mark_stopped(launch.scratch)
    before = project.todo()
    job_file = launch.recipe_file(project.stage("data", "test").folder.name)
    result = subprocess.run([sys.executable, "-m", "tuneproof.workers", job_file], capture_output=True, text=True)
    assert "interrupted" in result.stderr and project.todo() == before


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
