"""Sweeps are chosen on the validation split, and `plan` says what a pipeline will take."""

import json
import shutil

import pytest

import tiny
from harness import GRPO, OPD, RUNS, SFT, flip_a_byte, invoke, status, verify
from tuneproof.errors import InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.planning.jobs import threads_per_stage
from tuneproof.records.publishing import publish
from tuneproof.tuning.sweeps import winner


@pytest.fixture
def swept(project):
    rows = (project.folder / "train.csv").read_text().splitlines()
    (project.folder / "validation.csv").write_text("\n".join(rows[::5]))
    project.task["validation"] = "validation.csv"
    project.runs["sft"] = SFT | {"learning_rate": [1e-4, 1e-2, 1e-3]}
    return project


def evaluated_on_test(project):
    test = project.stage("data", "test").recipe.examples
    recipes = [json.loads(path.read_text()) for path in project.results.glob("stages/eval-*/recipe.json")]
    return [recipe["train"] for recipe in recipes if recipe["data"] == test and recipe.get("train")]


def test_only_the_winner_on_validation_meets_the_test_split(swept):
    board = swept.run()
    best = max(board.sweeps, key=lambda candidate: candidate.validation_score)
    assert [candidate.chosen for candidate in board.sweeps] == [candidate is best for candidate in board.sweeps]
    (row,) = [row for row in board.rows if row.run == "sft"]
    assert row.variant == best.variant == "learning_rate = 0.01"
    assert evaluated_on_test(swept) == [row.fingerprint]
    assert (swept.todo(), board.unfinished, board.blocked) == (set(), [], [])

    swept.runs["sft"] = SFT
    assert swept.todo() == set(), "writing the winner into the file reruns nothing"


def test_the_choice_is_made_again_when_a_rejected_candidate_is_trained_again(swept):
    swept.run(kinds=("data", "train"))
    (best,) = {run.train.folder for run in swept.plan().runs if run.label.variant == "learning_rate = 0.01"}
    flip_a_byte(best / "adapter" / "adapter_model.safetensors")
    assert [row.variant for row in swept.run().rows if row.run == "sft"] != ["learning_rate = 0.01"]
    shutil.rmtree(best)
    assert [row.variant for row in swept.run().rows if row.run == "sft"] == ["learning_rate = 0.01"]
    assert swept.todo() == set()


def test_a_finished_candidate_of_an_open_sweep_is_prepared_because_it_may_win(swept):
    swept.run(kinds=("data", "train", "prove", "eval"))
    plan = swept.plan()
    candidates = {run.eval.folder for run in plan.runs if run.role == "candidate"}
    assert len(candidates) == 3 and candidates <= {stage.folder for stage in plan.to_prepare()}
    swept.run()
    assert swept.plan().to_prepare() == []


def test_the_test_answers_have_no_say_in_the_choice(swept):
    test = (swept.folder / "test.csv").read_text()
    (swept.folder / "test.csv").write_text(
        test.replace(",red", ",x").replace(",blue", ",red").replace(",green", ",blue")
    )
    assert [row.variant for row in swept.run().rows if row.run == "sft"] == ["learning_rate = 0.01"]


@pytest.mark.extended
def test_children_build_on_the_winner_alone_and_can_sweep_too(swept):
    swept.runs.update(grpo=GRPO | {"group_size": [4, 8], "shuffled_control": True}, opd=OPD | {"start_from": "grpo"})
    board = swept.run()
    rows = {row.run: row for row in board.rows}
    assert rows.keys() == {"base", "sft", "grpo", "grpo-shuffled", "opd"}
    assert rows["grpo-shuffled"].variant == rows["grpo"].variant
    recipes = [json.loads(path.read_text()) for path in swept.results.glob("stages/train-*/recipe.json")]
    assert len(recipes) == 3 + 2 + 1 + 1
    assert {recipe["parent"] for recipe in recipes} == {None, rows["sft"].fingerprint, rows["grpo"].fingerprint}
    assert {state for _, state in swept.plan().states()} == {"done"}


def test_a_rejected_candidate_cannot_win(swept):
    swept.runs["sft"]["learning_rate"] = [1e30, 1e-4]
    board = swept.run()
    assert [run.variant for run in board.rejected] == ["learning_rate = 1e+30"]
    assert [row.variant for row in board.rows if row.run == "sft"] == ["learning_rate = 0.0001"]


def test_a_sweep_without_a_proved_candidate_blocks_its_children(swept):
    swept.runs.update(sft=SFT | {"learning_rate": [1e30, 1e-14]}, grpo=GRPO)
    board = swept.run()
    assert ([row.run for row in board.rows], len(board.rejected)) == (["base"], 2)
    assert ([run.run for run in board.blocked], board.unfinished, swept.todo()) == (["grpo"], [], set())


def test_a_sweep_needs_a_validation_split_and_valid_values(swept):
    swept.runs["sft"]["steps"] = [4, 0]
    with pytest.raises(InputError, match=r"runs\.sft\.steps: got 0"):
        swept.plan()
    swept.runs["sft"]["steps"] = 4
    del swept.task["validation"]
    with pytest.raises(InputError, match=r"never chosen on the test split\. Set tasks\.colours\.validation"):
        swept.plan()


@pytest.mark.extended
def test_a_sweep_with_a_child_and_a_level_runs_in_one_command(swept):
    swept.runs.update(sft=SFT | {"learning_rate": [1e-4, 1e-2]}, grpo=GRPO)
    swept.task["baseline"] = "chance"
    result = swept.command()
    assert result.returncode == 0, result.stderr
    assert "candidate 2 of 2 wins" in result.stderr
    assert (len(evaluated_on_test(swept)), swept.todo(), verify(swept.results)[0]) == (2, set(), 0)


@pytest.mark.parametrize("length", [4, 12])
def test_chained_sweeps_add_up_and_do_not_multiply(swept, length):
    swept.runs.clear()
    for link in range(length):
        swept.runs[f"link{link}"] = SFT | {"start_from": f"link{link - 1}" if link else "base", "steps": [1, 2, 3, 4]}
    assert sum(stage.recipe.kind == "train" for stage in swept.plan().pending()) == 4 * length
    shown = [(stage["kind"], stage["split"]) for stage in plan_of(swept)["stages"]]
    assert (shown.count(("train", None)), shown.count(("eval", "test"))) == (4 * length, 1 + length)


def test_what_follows_a_sweep_is_planned_for_its_winner_which_the_records_alone_can_tell(swept):
    swept.runs["child"] = SFT | {"start_from": "sft", "steps": 1, "learning_rate": [1e-3, 2e-3, 3e-3]}
    board = swept.run()
    rows = {row.run: row for row in board.rows}
    assert (rows.keys(), swept.todo()) == ({"base", "sft", "child"}, set())
    parents = [json.loads(path.read_text())["parent"] for path in swept.results.glob("stages/train-*/recipe.json")]
    assert sorted(parents, key=bool) == [None] * 3 + [rows["sft"].fingerprint] * 3

    board = build_leaderboard(swept.published).board
    shutil.rmtree(swept.results / "stages")
    assert build_leaderboard(publish(swept.plan())).board == board, "the records alone tell the winners"


def test_plan_and_status_mark_what_follows_an_open_decision_as_an_estimate(swept):
    swept.runs["child"] = SFT | {"start_from": "sft", "steps": 1}
    for stages in (plan_of(swept)["stages"], status(swept).values()):
        estimates = {(stage["kind"], stage["run"], stage["split"]) for stage in stages if stage["is_estimate"]}
        child = {("train", "child", None), ("prove", "child", None), ("eval", "child", "test")}
        assert estimates == {("eval", "sft", "test"), *child}
    assert invoke("plan", swept.file, "--results", swept.results).stdout.count("open decision") == 4
    swept.run()
    assert not any(stage["is_estimate"] for stage in plan_of(swept)["stages"])


def test_what_would_fail_only_after_a_later_candidate_won_is_refused_at_once(swept):
    swept.runs.update(sft=SFT | {"lora_rank": [4, 8]}, next=SFT | {"start_from": "sft"})
    swept.runs["last"] = SFT | {"start_from": "next", "lora_rank": 4}
    with pytest.raises(InputError, match=r"runs\.last\.lora_rank: a run goes on with its parent's adapter"):
        swept.plan()

    (swept.folder / "validation.csv").write_text("text,category,hint\na red owl,red,x\na blue owl,blue,y\n")
    swept.config["runs"] = {"asked": {"method": "prompt", "template": ["{text}", "{text} {hint}"]}}
    with pytest.raises(InputError, match="hint"):
        swept.plan()


def plan_of(project):
    return json.loads(invoke("plan", project.file, "--results", project.results, "--json").stdout)


def test_plan_estimates_what_is_left_to_do(project):
    project.config["price_per_hour"] = 3600
    project.runs.update(RUNS)
    plan = plan_of(project)
    estimates = {stage["run"]: stage["estimate"] for stage in plan["stages"] if stage["kind"] == "train"}
    assert plan["estimate"]["cost"] == plan["estimate"]["seconds"] > 0
    assert plan["estimate"]["tokens"] == sum(
        stage["estimate"]["tokens"] for stage in plan["stages"] if stage["estimate"]
    )
    for row in project.run().rows:
        if row.run in estimates:
            assert row.tokens / 2 < estimates[row.run]["tokens"] < row.tokens * 2
    assert plan_of(project)["estimate"] == {"tokens": 0, "seconds": 0, "memory_mb": 0, "cost": 0}


def test_plan_does_not_guess_the_size_of_a_model_that_it_has_not_seen(project):
    project.config["model"], project.runs["sft"] = "someone/something@" + "0" * 40, SFT
    estimate = plan_of(project)["estimate"]
    assert (estimate["tokens"] > 0, estimate["seconds"], estimate["cost"]) == (True, None, None)


@pytest.mark.parametrize("how", ["in process", pytest.param("by command", marks=pytest.mark.slow)])
def test_two_sweeps_may_share_a_candidate_that_wins_only_one(swept, how):
    swept.runs.clear()
    swept.runs.update(a=SFT | {"steps": [8, 40]}, b=SFT | {"learning_rate": [1e-2, 1e-4]})
    swept.runs.update(a2=SFT | {"start_from": "a", "steps": 1}, b2=SFT | {"start_from": "b", "steps": 1})
    if how == "by command":
        assert swept.command().returncode == 0
    board = swept.run(kinds=[]) if how == "by command" else swept.run()
    assert {row.run: row.variant for row in board.rows if row.variant} == {
        "a": "steps = 40",
        "b": "learning_rate = 0.01",
    }
    assert (board.unfinished, swept.todo(), len(board.rows)) == ([], set(), 5)


@pytest.mark.extended
def test_records_alone_tell_the_winner_and_who_was_blocked(swept):
    swept.runs.update(bad=GRPO | {"reward": swept.function("return 1")}, child=SFT | {"start_from": "bad"})
    before = swept.run()
    shutil.rmtree(swept.results / "stages")
    (swept.published / "manifest.json").unlink()
    assert swept.command("--until", "prepare").returncode == 3
    assert build_leaderboard(swept.published).board == before
    assert not list(swept.results.glob("stages/train-*"))


def test_a_larger_teacher_costs_more(project, tmp_path):
    large = tiny.make_model(tmp_path / "large", hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    project.runs.update(
        small=OPD | {"teacher": "base", "steps": 500}, large=OPD | {"teacher": str(large), "steps": 500}
    )
    estimates = {stage["run"]: stage["estimate"] for stage in plan_of(project)["stages"] if stage["kind"] == "train"}
    assert all(estimates["large"][key] > estimates["small"][key] for key in ("seconds", "memory_mb"))


def test_at_most_four_runs_go_side_by_side(project):
    project.runs.update({f"run{steps}": SFT | {"steps": steps} for steps in range(1, 9)})
    plan = project.plan()
    assert [cores // threads_per_stage(plan, cores) for cores in (1, 2, 4, 5, 7, 8, 10, 64)] == [1, 2, 4, 2, 3, 4, 3, 4]


def test_a_tie_goes_to_the_first_candidate_however_its_mean_is_rounded():
    assert winner([0.3, 0.1 + 0.2]) == winner([0.1 + 0.2, 0.3]) == 0
    assert (winner([None, 0.0]), winner([None, None])) == (1, None)
