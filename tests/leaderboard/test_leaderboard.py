import csv
import json
import shutil

import numpy as np
import pytest

import harness
import tiny
from harness import GRPO, SFT, Project, invoke


def test_rows_give_each_score_with_its_paired_lift(trained):
    board = json.loads((trained.published / "leaderboard.json").read_text())
    rows = {row["run"]: row for row in board["rows"]}
    assert (board["format"], board["rejected"]) == (1, [])
    assert [row["score"] for row in board["rows"]] == sorted((row["score"] for row in rows.values()), reverse=True)
    for run, row in rows.items():
        lines = (trained.stage("eval", run).folder / "completions.jsonl").read_text().splitlines()
        right = [line["completion"] == line["answer"] for line in map(json.loads, lines)]
        assert row["score"] == pytest.approx(sum(right) / 18, abs=1e-6)
        assert row["lift"] == pytest.approx(row["score"] - rows["base"]["score"], abs=1e-5)
        assert row["lift_interval"][0] <= row["lift"] <= row["lift_interval"][1]
    assert rows["sft"]["lift_interval"][0] > 0
    assert rows["grpo"]["parent_lift"] == pytest.approx(rows["grpo"]["score"] - rows["sft"]["score"], abs=1e-5)
    with (trained.published / "leaderboard.csv").open() as file:
        assert [float(row["score"]) for row in csv.DictReader(file)] == [row["score"] for row in board["rows"]]


def test_published_files_hold_no_data_text_and_no_paths(trained):
    text = "".join(path.read_text() for path in trained.published.rglob("*") if path.is_file())
    assert not any(f"{colour} {noun}" in text for colour in tiny.COLOURS for noun in tiny.NOUNS)
    assert trained.config["model"] not in text
    assert str(trained.folder.parents[1]) not in text


def test_a_repeated_prompt_counts_once(project):
    rows = (project.folder / "test.csv").read_text().splitlines()
    (project.folder / "test.csv").write_text("\n".join(rows + rows[1:2] * 31))
    assert project.run().rows[0].items == 18


def test_seeds_are_averaged_and_share_one_base_evaluation(warm):
    warm.config["seeds"] = [0, 1]
    assert "eval base" not in warm.todo()
    row = next(row for row in warm.run().rows if row.run == "sft")
    scores = [json.loads((warm.stage("eval", "sft", seed).folder / "scores.json").read_text()) for seed in (0, 1)]
    assert scores[0]["adapter"] != scores[1]["adapter"]
    assert row.seeds == [0, 1]
    assert row.score == pytest.approx(np.mean([list(seed["items"].values()) for seed in scores]), abs=1e-6)


def test_the_validation_split_can_be_scored_without_training_again(project):
    rows = (project.folder / "train.csv").read_text().splitlines()
    (project.folder / "validation.csv").write_text("\n".join(rows[:11]))
    project.task["validation"], project.runs["sft"] = "validation.csv", SFT
    project.run()
    assert "62 examples; 10 more belong to the test or validation split" in project.heard.lines
    project.config["evaluate_on"] = "validation"
    assert project.todo() == {"eval base", "eval sft"}
    board = project.run()
    assert (board.split, board.rows[0].items) == ("validation", 10)


def test_names_stay_text(warm):
    warm.runs["=cmd() | <script>[a](b)"] = warm.runs.pop("sft")
    warm.run()
    assert "'=cmd() | <script>" in (warm.published / "leaderboard.csv").read_text()
    assert r"| =cmd() \| &lt;script&gt;[a\](b) |" in (warm.published / "leaderboard.md").read_text()


def test_tables_are_rebuilt_from_records_alone_and_check_sees_an_edit(trained, tmp_path):
    folder = shutil.copytree(trained.published, tmp_path / "copy" / "demo")
    tables = {path: path.read_bytes() for path in folder.glob("leaderboard.*")}
    assert invoke("leaderboard", "--results", folder.parent, "--check").exit_code == 0
    for path in tables:
        path.write_text("edited")
    assert invoke("leaderboard", "--results", folder.parent, "--check").exit_code == 3
    assert (folder / "leaderboard.md").read_text() == "edited"
    assert "Lift over base" in invoke("leaderboard", "--results", folder.parent).stdout
    assert {path: path.read_bytes() for path in tables} == tables


def by_run(board):
    return {row.run: row for row in board.rows}


def test_what_stands_beside_each_score(trained):
    rows = by_run(trained.run())
    sft, grpo, opd = rows["sft"], rows["grpo"], rows["opd"]
    lines = list(map(json.loads, (trained.stage("eval", "sft").folder / "completions.jsonl").read_text().splitlines()))
    assert sft.gained - sft.lost == pytest.approx(18 * sft.lift, abs=1e-4)
    assert sft.classes == pytest.approx(
        {colour: np.mean([line["score"] for line in lines if line["answer"] == colour]) for colour in tiny.COLOURS},
        abs=1e-6,
    )
    assert sft.unparsed == pytest.approx(np.mean([line["completion"] not in tiny.COLOURS for line in lines]), abs=1e-6)
    assert rows["base"].truncated > 0.5 > sft.truncated
    assert (sft.verdict, sft.fingerprint) == ("proved", trained.stage("train", "sft").recipe.fingerprint)
    assert 64 * 9 <= sft.tokens <= 64 * 11, "64 rows of 7 to 9 prompt tokens and 2 of target"
    assert [grpo.total_seconds, opd.total_seconds] == pytest.approx(
        [sft.seconds + grpo.seconds, sft.seconds + opd.seconds]
    )
    assert sft.peak_memory_mb > 100
    assert (sft.rank, rows["base"].rank > 1) == (1, True)


def test_class_labels_can_be_kept_out_of_the_records(project):
    project.task["per_class"] = False
    project.run()
    assert not any("green" in path.read_text() for path in project.published.rglob("*.*"))


@pytest.mark.parametrize("fast_path", [True, False])
def test_pass_at_k_comes_from_samples_and_leaves_the_greedy_score_alone(warm, fast_path):
    greedy = by_run(warm.run())["sft"].score
    warm.config["fast_path"], warm.runs["sft"]["fast_path"], warm.task["pass_at"] = fast_path, True, [1, 16]
    row = by_run(warm.run())["sft"]
    assert row.score == greedy
    assert 0 < row.pass_at[1] < greedy < row.pass_at[16]
    warm.task["pass_temperature"] = 1e-4
    assert by_run(warm.run())["sft"].pass_at == {1: greedy, 16: greedy}


def test_a_shuffled_control_trains_on_the_same_rewards_in_another_order_and_is_not_ranked(trained):
    trained.runs["grpo"]["shuffled_control"] = True
    assert trained.todo() == {f"{kind} grpo-shuffled" for kind in ("train", "prove", "eval")}
    control = by_run(trained.run())["grpo-shuffled"]
    assert (control.role, control.rank, control.verdict, control.parent) == ("control", None, "proved", "sft")
    groups = [group for step in trained.steps("grpo-shuffled") for group in step.groups]
    assert all(sorted(group.rewards) == sorted(group.true_rewards) for group in groups)
    assert any(group.rewards != group.true_rewards for group in groups)
    assert [group.true_rewards for group in groups[:4]] == [group.rewards for group in trained.steps("grpo")[0].groups]


@pytest.mark.parametrize(("level", "score"), [("majority", 0.25), ("chance", 1 / 3)])
def test_guessing_levels(project, level, score):
    (project.folder / "train.csv").write_text("text,category\na,blue\nb,blue\nc,red\nd,green\n")
    (project.folder / "test.csv").write_text("text,category\ne,blue\nf,red\ng,red\nh,red\n")
    project.task["baseline"] = level
    row = by_run(project.run())[level]
    assert (row.score, row.rank, row.role) == (pytest.approx(score, abs=1e-6), None, "level")


def test_a_run_with_a_rejected_seed_is_shown_with_its_count_and_not_ranked(warm, monkeypatch):
    warm.config["seeds"] = [0, 1]
    warm.runs["shaky"] = GRPO | {"reward": warm.function("return random.random() * ('FLAT' not in os.environ)")}
    run_stage = harness.run_stage

    def flat_for_seed_1(stage, progress):
        with monkeypatch.context() as patch:
            if stage.label.seed == 1:
                patch.setenv("FLAT", "1")
            run_stage(stage, progress)

    monkeypatch.setattr(harness, "run_stage", flat_for_seed_1)
    row = by_run(warm.run())["shaky"]
    assert (row.rank, row.seeds, row.seeds_rejected, row.verdict) == (None, [0], 1, "partly proved")
    assert "1 of 2, 1 rejected" in (warm.published / "leaderboard.md").read_text()


def test_tasks_are_ranked_apart_and_averaged_by_weight(warm):
    warm.config["tasks"]["other"] = {"train": "train.csv", "test_size": 12, "max_new_tokens": 3, "weight": 3}
    warm.runs["partial"] = SFT | {"steps": 2, "tasks": ["other"]}
    board = warm.run()
    scores = {row.task: row for row in board.rows if row.run == "sft"}
    assert [average.run for average in board.averages] == ["sft", "base"]
    assert board.averages[0].score == pytest.approx((scores["colours"].score + 3 * scores["other"].score) / 4, abs=1e-5)
    assert board.averages[0].lift == pytest.approx((scores["colours"].lift + 3 * scores["other"].lift) / 4, abs=1e-5)
    assert [row.rank for row in scores.values()] == [1, 1]


def test_models_are_ranked_together_and_each_lift_is_over_its_own_base(warm, tmp_path):
    warm.config["model"] = [warm.config["model"], str(tiny.make_model(tmp_path / "second", seed=1))]
    rows = {(row.model, row.run): row for row in warm.run().rows}
    for model in ("tiny", "second"):
        assert rows[model, "sft"].lift == pytest.approx(rows[model, "sft"].score - rows[model, "base"].score, abs=1e-5)
    assert rows["tiny", "base"].rank == rows["second", "base"].rank > 1


def test_records_of_a_superseded_recipe_are_listed_but_never_ranked(warm):
    old = by_run(warm.run())["sft"].score
    rows = (warm.folder / "test.csv").read_text().splitlines()
    (warm.folder / "test.csv").write_text("\n".join(rows[:-3]))
    board = warm.run()
    assert {row.items for row in board.rows} == {15}
    assert {record.run: record.score for record in board.superseded}.items() >= {"sft": old}.items()
    assert "## Superseded" in (warm.published / "leaderboard.md").read_text()


def test_records_from_two_machines_merge_by_copying(tmp_path, model):
    here, there = (Project(tmp_path / machine / "demo", model) for machine in ("here", "there"))
    for seed, project in enumerate([here, there]):
        project.config["seeds"], project.runs["sft"] = [seed], SFT
        project.run()
    here.config["seeds"] = [0, 1]
    assert [run.seed for run in here.run(kinds=[]).unfinished] == [1]
    shutil.copytree(there.published / "records", here.published / "records", dirs_exist_ok=True)
    invoke("leaderboard", "--results", here.results)
    board = json.loads((here.published / "leaderboard.json").read_text())
    assert {row["run"]: row["seeds"] for row in board["rows"]} == {"sft": [0, 1], "base": []}, "a repeat is no seed"
    assert (board["unfinished"], board["superseded"]) == ([], [])
