"""SFT with `teacher = "self"`: rejection sampling from the policy, over rounds, with real trainers."""

import json
import shutil

import pytest

import tiny
from harness import SFT, verify
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.records.publishing import publish
from tuneproof.stages.scores import COVERAGE, Coverage

SELF = SFT | {"teacher": "self", "steps": 6, "attempts": 8}
SAYS_THE_COLOUR = "return float(completion.strip() in set(prompt.split()) & {'red', 'green', 'blue'})"


def planned(project, name):
    return next(run for run in project.plan().runs if run.label.run == name)


def test_each_round_samples_the_last_and_is_proved_and_paid_for(warm):
    warm.runs["own"] = SELF | {"start_from": "sft", "rounds": 3, "steps": 3}
    rows = {row.run: row for row in warm.run().rows}
    rounds = planned(warm, "own").rounds()
    starts = [warm.stage("train", "sft"), *(each.train for each in rounds[:2])]
    for each, start in zip(rounds, starts, strict=True):
        assert each.before.inputs["subject"] == each.train.inputs["parent"] == start.folder
        assert each.prove.state() == "done" and Coverage.read(each.before.folder / COVERAGE).attempts == 3 * 8 * 8
    kept = [example for each in rounds for example in read_examples(each.before.folder)]
    assert all(example.target == example.answer for example in kept)
    assert len({example.prompt for example in kept}) == len(kept) > 24

    seconds = sum(stage.receipt().cost.seconds for each in rounds for stage in (each.before, each.train))
    assert rows["own"].seconds == pytest.approx(seconds, abs=0.01) and rows["own"].parent == "sft"
    assert rows["own"].total_seconds == pytest.approx(seconds + rows["sft"].seconds, abs=0.01)
    sampling = sum((cost := each.before.receipt().cost).seconds * cost.threads for each in rounds)
    steps = sum(
        json.loads(line)["work_seconds"] for each in rounds for line in (each.train.folder / "events.jsonl").open()
    )
    assert rows["own"].work_seconds == pytest.approx(rows["sft"].work_seconds + sampling + steps, abs=0.01)

    published = (warm.published / "records" / rows["own"].records[0]).read_text()
    assert rounds[0].train.recipe.data not in published and kept[0].prompt not in published
    assert verify(warm.results)[0] == 0
    warm.runs["own"]["rounds"] = 2
    assert warm.todo() == {"eval own"}


def test_it_learns_from_a_checker_without_answers_and_a_reward_that_is_never_1(project):
    for name in ("train", "test"):
        lines = (project.folder / f"{name}.csv").read_text().splitlines()
        (project.folder / f"{name}.csv").write_text("".join(line.partition(",")[0] + "\n" for line in lines))
    project.task["grader"] = project.function(SAYS_THE_COLOUR, "checker", "completion, prompt")
    graded = "words = completion.split()\nreturn 0.5 * bool(set(words) & {'red', 'green', 'blue'}) - 0.1 * len(words)"
    project.task["reward"] = project.function(graded, parameters="completion")
    project.runs["own"] = SELF | {"rounds": 2, "steps": 9, "attempts": 16}
    rows = {row.run: row for row in project.run().rows}
    first, second = (Coverage.read(each.before.folder / COVERAGE) for each in planned(project, "own").rounds())
    assert second.mean_reward > first.mean_reward + 0.1 and rows["own"].score > rows["base"].score
    assert "its own reply" in project.evidence("own").notes["demonstrations"]


def test_a_run_that_earns_nothing_is_skipped_and_a_broken_reward_stops_it(warm):
    warm.task["reward"] = warm.function("return 0.0")
    warm.runs["own"] = SELF | {"rounds": 2, "steps": 1}
    board = warm.run()
    assert [run.run for run in board.skipped] == ["own"] and not board.blocked and not warm.todo()
    warm.task["reward"] = warm.function("return float('nan')", "broken")
    with pytest.raises(InputError, match="NaN"):
        warm.run()


def test_a_rejected_round_rejects_the_run_also_in_a_fresh_clone(warm):
    warm.runs["own"] = SELF | {"start_from": "sft", "rounds": 3, "steps": 2, "learning_rate": 1e-12}
    warm.runs["child"] = SFT | {"start_from": "own"}
    board = warm.run()
    assert [run.run for run in board.rejected] == ["own"] and [run.run for run in board.blocked] == ["child"]
    assert [each.before.state() for each in planned(warm, "own").rounds()] == ["done", "blocked", "blocked"]
    shutil.rmtree(warm.results / "stages")
    assert build_leaderboard(publish(warm.plan())).board.rejected == board.rejected


def test_seeds_draw_their_own_prompts_and_rounds_can_be_swept(project):
    project.config["seeds"], project.task["validation_size"] = [0, 1], 9
    project.runs["own"] = SELF | {"rounds": [1, 2], "steps": 100}
    runs = [run for run in project.plan().runs if run.train]
    one, two = (run for run in runs if run.role == "candidate")
    assert two.earlier_rounds[0].train.folder == one.train.folder
    assert len({run.before.folder for run in runs if run.role == "ranked"}) == 2
    assert one.before.recipe.draw.count == 63


@pytest.mark.parametrize("what", ["run", "folder"])
def test_a_run_or_a_model_named_self_still_teaches(project, what):
    if what == "run":
        project.runs["self"] = SFT
    else:
        tiny.make_model(project.folder / "self", seed=1)
    project.runs["student"] = dict(SELF)
    recipe = planned(project, "student").before.recipe
    assert recipe.grader and not recipe.draw and bool(recipe.train) == (what == "run")
    project.runs["student"]["rounds"] = 2
    with pytest.raises(InputError, match=r"rounds: .*Rename"):
        project.plan()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (SFT | {"rounds": 2}, "rounds: only a run that teaches itself"),
        (SFT | {"rounds": 2, "teacher": "base"}, "rounds: only a run that teaches itself"),
        (SELF | {"score_teacher": False}, "score_teacher"),
        ({"method": "opd", "teacher": "self"}, "Only SFT can teach itself"),
    ],
)
def test_what_cannot_be_honoured_is_refused(project, run, message):
    project.runs["bad"] = run
    with pytest.raises(InputError, match=message):
        project.plan()
