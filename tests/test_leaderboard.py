import csv
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tiny
from harness import SFT, invoke
from tuneproof.leaderboard.statistics import paired_lift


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
    assert row.score == pytest.approx(np.mean([list(one["items"].values()) for one in scores]), abs=1e-6)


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


@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.sampled_from([-1, 0, 0.5, 1])))
def test_an_interval_holds_its_estimate_and_mirrors_with_it(differences):
    lift, mirrored = paired_lift(differences), paired_lift(-differences)
    assert -1 <= lift.low <= lift.value <= lift.high <= 1
    assert lift.low < lift.high
    assert (lift.low, lift.high) == pytest.approx((-mirrored.high, -mirrored.low))


def test_8_of_14_to_11_of_14_is_no_sure_gain():
    assert paired_lift(np.array([[1] * 3 + [0] * 11])).low < 0


@pytest.mark.parametrize("items", [14, 200, 2000])
def test_intervals_cover_the_true_lift(items):
    draws = np.random.default_rng(0).choice([1, -1, 0], p=[0.25, 0.1, 0.65], size=(2000, 1, items))
    coverage = np.mean([lift.low <= 0.15 <= lift.high for lift in map(paired_lift, draws)])
    assert 0.93 <= coverage <= 0.99
