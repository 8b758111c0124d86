"""A budget on real trainers. The pace is given, so that the tiny model races the same on any machine."""

import json
import shutil
import tomllib

import numpy as np
import pytest

from harness import Project, invoke, verify
from tuneproof.errors import InputError
from tuneproof.planning.planner import expand
from tuneproof.stages.race import Pace, Timing
from tuneproof.workers.runner import run_stage
from tuneproof.workers.stages import race as worker
from tuneproof.workflow.rounds import Rounds

RUNS = {
    "few": {"method": "prompt"},
    "sft": {"method": "sft"},
    "grpo": {"method": "grpo", "start_from": "sft", "batch_size": 2, "group_size": 4},
}


def even_timing(work):
    """A step takes a second, and all else of a candidate four."""
    steps = work.candidate.steps
    is_new = work.evaluation not in work.shared
    pace = Pace(step=float(steps > 0), setup=2, scoring=2)
    return Timing(pace=pace, seconds=is_new * (4 + steps - work.resumed))


@pytest.fixture
def even_pace(monkeypatch):
    monkeypatch.setattr(worker, "_timing", even_timing)


def with_budget(project, budget, **runs):
    project.config["budget"] = budget
    project.task.update(validation_size=20, baseline="majority")
    project.runs.update(runs)
    return project


@pytest.fixture(scope="module")
def _raced(tmp_path_factory, model):
    project = with_budget(Project(tmp_path_factory.mktemp("raced") / "demo", model), "4m", **RUNS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "_timing", even_timing)
        return project, project.run(), project.heard.lines


@pytest.fixture
def raced(_raced, tmp_path):
    return _raced[0].copy(tmp_path / "demo")


def race_of(project):
    return project.plan().races[0].race


def finals(plan):
    return {
        (run.label.task, run.label.model, run.label.run, run.label.seed): run.eval.recipe.fingerprint
        for run in plan.runs
    }


def test_each_run_is_tuned_proved_and_ranked_within_the_budget(_raced):
    project, board, _ = _raced
    race, rows = board.races[0].race, {row.run: row for row in board.rows}
    assert rows.keys() == {"base", "majority", *RUNS} and not (board.unfinished or board.rejected or race.ordered)
    assert 0.8 * 240 <= race.spent <= 240
    for run in RUNS:
        assert len({result.candidate.line for result in race.results if result.candidate.run == run}) > 1
    assert rows["sft"].verdict == rows["grpo"].verdict == "proved" and rows["sft"].score > rows["base"].score
    assert "learning_rate = " in rows["sft"].variant and "shots = " in rows["few"].variant
    assert verify(project.results)[0] == 0 and not project.todo()


def test_no_test_score_exists_until_the_last_decision(_raced):
    stages = _raced[0].plan().stages()

    def times(wanted):
        return [(stage.folder / "receipt.json").stat().st_mtime_ns for stage in stages if wanted(stage)]

    tests = times(lambda stage: stage.recipe.kind == "eval" and stage.label.split != "validation")
    assert len(tests) >= 5 and min(tests) > max(times(lambda stage: stage.recipe.kind == "race"))


def test_the_standings_the_conclusion_and_the_page_tell_of_the_race(_raced):
    project, board, lines = _raced
    assert any(line.startswith("  grpo: waits") for line in lines) and any("of 4m spent" in line for line in lines)
    said = "\n".join([board.conclusions[0].text, *board.conclusions[0].notes])
    assert "The race for 4m gave few " in said and "steps" in said
    page = (project.published / "leaderboard.html").read_text()
    assert "The race of sft" in page and "The candidates" in page


def test_a_winner_goes_on_from_its_checkpoint_to_the_adapter_of_a_whole_training(raced):
    final = next(run.train for run in raced.plan().runs if run.label.run == "sft")
    assert "resuming after step" in "".join(raced.heard.lines) or json.loads(
        (final.folder / "receipt.json").read_text()
    )
    before = (final.folder / "adapter" / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(final.folder)
    run_stage(final.replace(shorter=(), when=type(final.when)()), raced.heard)
    assert not any("resuming" in line for line in raced.heard.lines)
    assert (final.folder / "adapter" / "adapter_model.safetensors").read_bytes() == before


def test_tuned_toml_has_the_same_final_recipes_and_nothing_left_to_do(raced):
    file = raced.published / "tuned.toml"
    written = tomllib.loads(file.read_text())
    assert "budget" not in written and {"learning_rate", "steps", "schedule"} <= written["runs"]["sft"].keys()
    tuned = Rounds(file, raced.results)
    assert finals(tuned.plan) == finals(raced.plan()) and not tuned.next()
    assert str(raced.folder) not in file.read_text()
