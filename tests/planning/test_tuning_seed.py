"""With several seeds, a sweep is tuned on a seed of its own, and only its winner is trained on `seeds`."""

import json
import shutil

import pytest

from harness import GRPO, OPD, SFT, flip_a_byte, invoke, verify
from tuneproof.errors import InputError
from tuneproof.export.stored_run import find_run
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.records.finding import Wanted
from tuneproof.records.publishing import publish
from tuneproof.tuning.sweeps import tuning_seed
from tuneproof.workers.runner import run_stage

TUNING, SLOW, FAST = 1001, "learning_rate = 0.0001", "learning_rate = 0.01"


@pytest.fixture
def swept(project):
    project.config["seeds"] = [3, 4]
    project.task["validation_size"] = 12
    project.runs["sft"] = SFT | {"learning_rate": [1e-4, 1e-2]}
    return project


def named(stages, kind):
    return [(stage.label.run, stage.label.seed) for stage in stages if stage.recipe.kind == kind]


def stored_seeds(project):
    return sorted(json.loads(path.read_text())["seed"] for path in project.results.glob("stages/train-*/recipe.json"))


def assert_the_records_alone_give_the_same_board(project):
    board = build_leaderboard(project.published).board
    shutil.rmtree(project.results / "stages")
    (project.published / "manifest.json").unlink()
    assert build_leaderboard(publish(project.plan())).board == board


def test_the_tuning_seed_is_none_of_several_and_outlasts_added_ones():
    assert [tuning_seed(seeds) for seeds in ([7], [0, 1], [0, 1, 42], [1002, 1001])] == [7, TUNING, TUNING, 1003]


def test_only_the_winner_is_trained_on_the_seeds(swept):
    assert named(swept.plan().due(), "train") == [("sft", TUNING)] * 2
    shown = json.loads(invoke("plan", swept.file, "--results", swept.results, "--json").stdout)["stages"]
    trainings = [(stage["seed"], stage["is_estimate"]) for stage in shown if stage["kind"] == "train"]
    assert trainings == [(TUNING, False), (TUNING, False), (3, True), (4, True)]

    board = swept.run()
    assert stored_seeds(swept) == [3, 4, TUNING, TUNING]
    assert [(each.variant, each.seeds, each.chosen) for each in board.sweeps] == [
        (SLOW, [TUNING], False),
        (FAST, [TUNING], True),
    ]
    assert [(row.variant, row.seeds, row.verdict) for row in board.rows if row.run == "sft"] == [
        (FAST, [3, 4], "proved")
    ]
    assert (swept.todo(), board.unfinished, verify(swept.results)[0]) == (set(), [], 0)
    assert "0 unused stages" in invoke("clean", "--results", swept.results).stdout

    # The tuning seed's adapter is handed over only to who names the candidate.
    assert find_run(swept.results, Wanted("sft", seed=4)).result.training == swept.stage("train", "sft", 4).folder
    assert find_run(swept.results, Wanted("sft")).result.entry.label.seed == 3
    with pytest.raises(InputError, match="seeds 3 4"):
        find_run(swept.results, Wanted("sft", seed=TUNING))
    assert find_run(swept.results, Wanted(f"sft ({FAST})")).result.entry.label.seed == TUNING
    assert "mean of 2 seeds" in invoke("show", "sft", "--results", swept.results).stdout

    swept.config["seeds"] = [3, 4, 5]
    assert (named(swept.plan().pending(), "train"), "choose sft" in swept.todo()) == ([("sft", 5)], False)
    swept.config["seeds"] = [3, 4]
    sweep, swept.runs["sft"] = swept.runs["sft"], SFT
    assert swept.todo() == set(), "writing the winner into the file reruns nothing"
    swept.runs["sft"] = sweep
    assert_the_records_alone_give_the_same_board(swept)


def test_a_winner_that_was_trained_before_is_not_trained_again(swept):
    sweep, swept.runs["sft"] = swept.runs["sft"], SFT
    before = swept.run()
    swept.runs["sft"] = sweep
    assert [row.fingerprint for row in swept.run().rows] == [row.fingerprint for row in before.rows]
    assert stored_seeds(swept) == [3, 4, TUNING, TUNING]


def test_candidates_build_on_the_first_seed_and_share_its_gate_and_demonstrations(swept):
    swept.config["tasks"]["other"] = {"test": "test.csv", "max_new_tokens": 2}
    swept.task["also_test"] = ["other"]
    swept.runs["grpo"] = GRPO | {"steps": [1, 2], "gate": True, "shuffled_control": True}
    swept.runs["opd"] = OPD | {"steps": [1, 2]}
    swept.runs["taught"] = SFT | {"teacher": "sft", "steps": [1, 2]}
    plan = swept.plan()
    for run in plan.runs:
        if run.train and run.label.run != "sft":
            seed = 3 if run.role == "candidate" else run.label.seed
            earlier = [*run.train.inputs.values(), *(run.before.inputs.values() if run.before else ())]
            assert {path for path in earlier if path.name.startswith("train-")} == {
                swept.stage("train", "sft", seed).folder
            }
            assert f"-s{run.label.seed}-" in run.train.folder.name and run.train.recipe.seed == run.label.seed
    assert {run.label.seed for run in plan.runs if run.role in ("control", "transfer")} == {3, 4}
    assert named(plan.pending(), "gate") == [("grpo", 3), ("grpo", 4)]
    assert named(plan.pending(), "teach") == [("taught", 3), ("taught", 4)]
    assert len(named(plan.pending(), "train")) == 4 * (2 + 2) + 2


@pytest.mark.extended
def test_a_chain_of_sweeps_with_a_gate_and_a_control_is_proved(swept):
    swept.runs["grpo"] = GRPO | {"steps": [2, 3], "gate": True, "shuffled_control": True}
    board = swept.run()
    rows = {row.run: row for row in board.rows if row.run != "base"}
    assert {run: row.seeds for run, row in rows.items()} == {"sft": [3, 4], "grpo": [3, 4], "grpo-shuffled": [3, 4]}
    assert stored_seeds(swept) == [3] * 3 + [4] * 3 + [TUNING] * 4
    assert rows["grpo"].total_seconds > rows["grpo"].seconds and verify(swept.results)[0] == 0
    assert_the_records_alone_give_the_same_board(swept)


def test_prompts_are_tuned_on_other_shots_than_they_are_scored_with(swept):
    swept.config["runs"] = {"few": {"method": "prompt", "shots": [1, 2]}}
    swept.runs["none"] = {"method": "prompt", "system": ["a", "see"]}
    board = swept.run()
    assert [(each.run, each.seeds) for each in board.sweeps] == [("few", [TUNING])] * 2 + [("none", [])] * 2
    assert {row.run: row.seeds for row in board.rows} == {"base": [], "few": [3, 4], "none": []}
    assert swept.stage("eval", "few", TUNING).recipe.prompt.shots.seed == TUNING


def test_on_validation_too_the_winners_row_leaves_out_the_tuning_seed(swept):
    swept.config["evaluate_on"] = "validation"
    board = swept.run()
    assert [(row.variant, row.seeds) for row in board.rows if row.run == "sft"] == [(FAST, [3, 4])]


def test_a_sweep_whose_candidates_are_all_rejected_trains_no_seed(swept):
    swept.runs.update(sft=SFT | {"learning_rate": [1e30, 1e-14]}, child=SFT | {"start_from": "sft", "steps": [1, 2]})
    board = swept.run()
    assert [run.seed for run in board.rejected] == stored_seeds(swept) == [TUNING] * 2
    assert {(run.run, run.seed) for run in board.blocked} >= {("sft", 3), ("sft", 4), ("child", 3), ("child", 4)}
    assert (board.unfinished, swept.todo()) == ([], set())
    assert_the_records_alone_give_the_same_board(swept)


def test_a_winner_that_is_rejected_on_a_seed_is_unranked_and_not_replaced(swept):
    for stage in swept.plan().due():
        run_stage(stage, swept.heard)
    run_stage(training := swept.stage("train", "sft", 4), swept.heard)
    (training.folder / "events.jsonl").write_text("")
    board = swept.run()
    (row,) = [row for row in board.rows if row.run == "sft"]
    assert (row.variant, row.seeds, row.verdict, row.rank) == (FAST, [3], "partly proved", None)
    assert (stored_seeds(swept), swept.todo()) == ([3, 4, TUNING, TUNING], set())


def test_a_parent_that_is_rejected_on_the_first_seed_blocks_the_whole_sweep(swept):
    swept.runs.update(sft=SFT, child=SFT | {"start_from": "sft", "steps": [1, 2]})
    for stage in swept.plan().due():
        if stage.recipe.kind == "data" or (stage.recipe.kind, stage.label.run) == ("train", "sft"):
            run_stage(stage, swept.heard)
    (swept.stage("train", "sft", 3).folder / "events.jsonl").write_text("")
    board = swept.run()
    assert {(run.run, run.seed) for run in board.blocked} == {("child", seed) for seed in (3, 4, TUNING)}
    assert (stored_seeds(swept), board.unfinished) == ([3, 4], [])
    assert_the_records_alone_give_the_same_board(swept)


def test_a_gate_that_stays_shut_leaves_nothing_unfinished(swept):
    flat = GRPO | {"steps": [1, 2], "gate": True, "reward": swept.function("return 0")}
    swept.runs.update(sft=SFT, grpo=flat)
    board = swept.run()
    assert {(run.run, run.seed) for run in board.skipped} == {("grpo", TUNING), ("grpo", 3)}
    assert [(run.run, run.seed) for run in board.blocked] == [("grpo", 4)]
    assert (stored_seeds(swept), board.unfinished, swept.todo()) == ([3, 4], [], set())
    shutil.rmtree(swept.results / "stages")
    assert build_leaderboard(publish(swept.plan())).board == board


def test_a_candidate_that_is_trained_again_and_wins_takes_over_the_seeds(swept):
    swept.run(kinds=("data", "train"))
    (best,) = [run.train.folder for run in swept.plan().runs if run.label.variant == FAST]
    flip_a_byte(best / "adapter" / "adapter_model.safetensors")
    assert [(row.variant, row.seeds) for row in swept.run().rows if row.run == "sft"] == [(SLOW, [3, 4])]
    shutil.rmtree(best)
    assert named(swept.plan().due(), "train") == [("sft", TUNING)]
    assert [(row.variant, row.seeds) for row in swept.run().rows if row.run == "sft"] == [(FAST, [3, 4])]


def test_status_counts_the_candidates_once_and_the_winner_for_each_seed(swept):
    def trainings():
        shown = json.loads(invoke("status", swept.file, "--results", swept.results, "--json").stdout)["stages"]
        return [(stage["seed"], stage["state"], stage["is_estimate"]) for stage in shown if stage["kind"] == "train"]

    assert trainings() == [(TUNING, "waiting", False)] * 2 + [(3, "waiting", True), (4, "waiting", True)]
    for stage in swept.plan().due():
        run_stage(stage, swept.heard)
    assert trainings() == [(TUNING, "done", False)] * 2 + [(3, "waiting", False), (4, "waiting", False)]


@pytest.mark.extended
def test_only_a_child_brings_the_tuning_and_the_winners_seeds(swept):
    swept.runs.update(child=SFT | {"start_from": "sft", "steps": 1}, other=SFT | {"steps": [1, 2]})
    result = swept.command("--only", "colours/child")
    assert result.returncode == 0, result.stderr
    assert stored_seeds(swept) == [3, 3, 4, 4, TUNING, TUNING]
    assert swept.todo() == {f"{kind} other" for kind in ("train", "prove", "choose", "eval")}
