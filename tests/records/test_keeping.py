"""A colleague, with other software and none of the stages, adds one run."""

import shutil
import time
from importlib import metadata

import pytest

from harness import GRPO, OPD, SFT, Project, invoke, verify
from tuneproof.leaderboard.render import phrases
from tuneproof.runtime import software


@pytest.fixture(scope="module")
def _committed(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("committed") / "demo", model)
    project.task.update(validation_size=9, baseline="majority")
    project.runs.update(
        few={"method": "prompt", "shots": 1},
        sft=SFT | {"learning_rate": [1e-5, SFT["learning_rate"]]},
        pupil=OPD | {"teacher": "sft", "steps": 2},
        flat=GRPO | {"steps": 1, "reward": project.function("return 0")},
        after=SFT | {"start_from": "flat"},
    )
    board = project.run()
    shutil.rmtree(project.results / "stages")
    return project, board


@pytest.fixture
def clone(_committed, tmp_path, monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99" if name == "jinja2" else real(name))
    software.installed_version.cache_clear()
    project = _committed[0].copy(tmp_path / "demo")
    project.runs["added"] = SFT | {"steps": 2}
    yield project
    software.installed_version.cache_clear()


def marked(board):
    return {row.run: each.message for row in board.rows for each in row.warnings if each.code == "other_software"}


def test_the_runs_that_were_not_asked_for_stay_ranked_and_are_marked(_committed, clone):
    before, board = _committed[1], clone.run(only=["colours/added"])
    scores = {row.run: (row.score, row.variant) for row in board.rows}
    assert {row.run: (row.score, row.variant) for row in before.rows}.items() < scores.items()
    assert "1e-05" not in scores["sft"][1], "the sweep's winner is not its first candidate"
    assert all(row.rank for row in board.rows if row.role == "ranked") and not board.unfinished
    assert (board.sweeps, board.rejected, board.blocked) == (before.sweeps, before.rejected, before.blocked)
    assert [run.run for run in (*board.rejected, *board.blocked)] == ["flat", "after"]
    assert marked(board).keys() == {"few", "sft", "pupil"} and "with jinja2 3." in marked(board)["sft"]
    assert [old.run for old in board.superseded] == ["base"]
    assert {run["run"] for run in verify(clone.results)[1] if run["reasons"]} == {"flat"}


def test_an_edit_supersedes_the_run_and_what_builds_on_it(clone):
    clone.runs["sft"]["steps"] += 1
    board = clone.run(only=["colours/added"])
    assert marked(board).keys() == {"few"}
    assert {run.run for run in board.unfinished} == {"sft", "pupil", "flat", "after"}


def test_a_run_does_not_get_the_record_of_its_twin_on_the_fast_path(clone):
    clone.runs["twin"] = clone.runs["pupil"] | {"fast_path": False}
    board = clone.run(only=["colours/added"])
    assert "pupil" in marked(board) and [run.run for run in board.unfinished] == ["twin"]


def test_other_data_supersedes_all(clone):
    clone.task["test_limit"] = 5
    assert {row.run for row in clone.run(only=["colours/added"]).rows} == {"base", "added"}


def test_show_lists_the_earlier_scores_the_latest_first_with_the_folders_that_are_here(clone):
    for limit in (7, 5):
        clone.task["test_limit"] = limit
        clone.run(only=["colours/few"])
    lines = invoke("show", "few", "--results", clone.results).stdout.splitlines()
    here, committed = (line for line in lines if line.startswith("Earlier: 20"))
    assert " on 7 items" in here and "stages" not in committed
    assert invoke("compare", "few", here.rpartition(", ")[2], "--results", clone.results).exit_code == 0


def test_a_run_that_is_asked_for_is_scored_again_and_its_earlier_score_is_dated(clone):
    today = time.strftime("%Y-%m-%d", time.gmtime())
    board = clone.run(only=["colours/few"])
    assert marked(board).keys() == {"sft", "pupil"}
    [row], [old] = ([each for each in listed if each.run == "few"] for listed in (board.rows, board.superseded))
    assert old.date <= row.date >= today and old.items == row.items and row.date in phrases.caption(board)
