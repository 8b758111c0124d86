"""A pipeline of two sweeps and a gate, one after another, for the tests that run it here and on Slurm."""

import re

from harness import GRPO, SFT
from tuneproof.leaderboard.board import build_leaderboard

DECISIONS = ["choose sft", "choose more", "gate grpo"]
SIGNAL_AT = """
import os, time
from pathlib import Path

def _run(stage, progress, *more, run=_run):
    is_the_decision = f"{stage.recipe.kind} {stage.label.run}" == DECISION
    if not (is_the_decision and MOMENT == "before"):
        run(stage, progress, *more)
    if is_the_decision:
        command = int(Path("command.pid").read_text()) if Path("command.pid").exists() else os.getpgrp()
        os.kill(command, NUMBER) if NUMBER == 15 else os.killpg(command, NUMBER)
        time.sleep(5)
        os._exit(1)
"""


def set_up(project):
    """The last candidate wins each sweep, so what is run is never what was estimated."""
    project.task.update(validation_size=12, baseline="majority")
    project.runs["sft"] = SFT | {"learning_rate": [1e-4, 1e-2]}
    project.runs["more"] = SFT | {"start_from": "sft", "steps": [1, 2]}
    project.runs["grpo"] = GRPO | {"start_from": "more", "gate": True}
    return project


def signal_at(decision, moment, number):
    """An order to signal the command from a decision's worker, just before or after the decision is stored.

    SIGTERM goes to the command alone, and SIGKILL to its whole group. On a cluster, command.pid must name it.
    """
    names = f"DECISION, MOMENT, NUMBER = {decision!r}, {moment!r}, {int(number)}"
    return {"in": "tuneproof.workers.runner", "run": f"{names}\n{SIGNAL_AT}"}


def outcome(board):
    rows = {row.run: (row.variant, row.score) for row in board.rows}
    assert (rows["sft"][0], rows["more"][0], board.unfinished) == ("learning_rate = 0.01", "steps = 2", [])
    return rows


def published_outcome(project):
    return outcome(build_leaderboard(project.published).board)


def assert_no_job_was_idle(project):
    """Every job's log tells of a stage that it finished, and together they tell of each stage once."""
    logs = [log for log in project.folder.glob(".snakemake/log/*/**/*.log") if log.name != "prepare.log"]
    last_lines = r"^\[(.*)\] (?:\d+ examples|step (\d+)/\2|proved|score|candidate|\d+ of \d+ samples)"
    finished = [re.findall(last_lines, log.read_text(), re.MULTILINE) for log in logs]
    assert all(finished), logs
    assert sum(map(len, finished)) == len(list(project.results.glob("stages/*/receipt.json"))) == 25
