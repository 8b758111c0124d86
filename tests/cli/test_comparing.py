"""`compare` with an earlier run, `--require` and `--by`."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score

import tiny
from boards import Scored, leaderboard_of, right
from harness import SFT, invoke
from judges import serve_a_rule
from tuneproof.errors import InputError
from tuneproof.leaderboard import slices
from tuneproof.records.files import MANIFEST, read_manifest

TEST = tiny.ROWS[::5]
NEW = [("drop a red see", "red"), ("want a green paint", "green"), ("hat blue", "blue")]
NEXT = dict(zip(tiny.COLOURS, np.roll(tiny.COLOURS, 1).tolist(), strict=True))
DROPPED, CORRECTED = 4, 5
KEPT = len(TEST) - DROPPED


def write_test(project, rows, **columns):
    with (project.folder / "test.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "category", *columns])
        writer.writerows([*row, *(values[place] for values in columns.values())] for place, row in enumerate(rows))
    project.task.update(prompt="text", answer="category")


def next_weeks_rows():
    kept = TEST[DROPPED:]
    return [*((text, NEXT[colour]) for text, colour in kept[:CORRECTED]), *kept[CORRECTED:], *NEW]


def a_week_later(project, run="sft"):
    """Drop, correct and add test items. Return the eval stage that the run had before."""
    project.run()
    before = project.stage("eval", run).folder
    write_test(project, next_weeks_rows())
    project.run()
    return before


def compare(results, *arguments):
    result = invoke("compare", *arguments, "--results", results, "--json")
    return json.loads(result.stdout) | {"code": result.exit_code}


def shown(project, *arguments):
    return list(map(json.loads, invoke("show", *arguments, "--results", project.results, "--json").stdout.splitlines()))


@pytest.mark.parametrize("metric", ["mean", "macro_f1", "f1:blue", "balanced_accuracy"])
def test_the_same_weights_differ_on_no_item_after_the_golds_are_corrected(warm, metric):
    warm.task["metric"] = metric
    last_weeks_rows = warm.stage("data", "test").folder
    before = a_week_later(warm)
    shutil.rmtree(last_weeks_rows)  # As `clean` does.
    found = compare(warm.results, "sft", before)
    counts = {"paired": KEPT, "regraded": CORRECTED, "only_a": len(NEW), "only_b": DROPPED}
    assert found["counts"] == counts | {"trained_on": 0, "ungraded": 0}
    assert (found["difference"], found["items"]) == (0, [])
    assert 0 < found["a_score"] == found["b_score"] < 1
    text = invoke("compare", before, "sft", "--results", warm.results).stdout
    assert f"They share {KEPT} items. Left out: {DROPPED} that only earlier sft has; 3 that only sft has." in text


def test_an_earlier_training_is_held_to_todays_metric_and_grader(warm):
    before = warm.stage("train", "sft").folder
    replies = {item["prompt"]: item["completion"].strip() for item in shown(warm, "sft")}
    write_test(warm, next_weeks_rows())
    warm.task.update(metric="macro_f1", grader="regex:(red|green|blue)")
    warm.runs["sft"] = SFT | {"steps": 3}
    warm.run()
    texts, golds = zip(*next_weeks_rows()[:KEPT], strict=True)
    expected = f1_score(golds, [replies[text] for text in texts], labels=tiny.COLOURS, average="macro")
    for folder in (before, before / "adapter"):
        found = compare(warm.results, "sft", folder, "--seed", 0)
        assert (found["b_score"], found["counts"]["regraded"]) == (pytest.approx(expected, abs=1e-6), KEPT)
    assert all(item["row"] == {"text": item["prompt"], "category": item["answer"]} for item in found["items"])
    assert {item["prompt"]: item["completion"].strip() for item in shown(warm, before)} == replies


@pytest.mark.extended
def test_the_users_grader_grades_again_where_any_column_has_changed(warm):
    warm.task["grader"] = warm.function('return float(completion.strip() == row.get("truth", answer))')
    write_test(warm, TEST, truth=[colour for _, colour in TEST])
    warm.run()
    before = warm.stage("eval", "sft").folder
    write_test(warm, TEST, truth=[NEXT[colour] if place < 3 else colour for place, (_, colour) in enumerate(TEST)])
    warm.run()
    found = compare(warm.results, "sft", before)
    assert (found["counts"]["regraded"], found["items"]) == (3, [])
    warm.function("return 1.0 if completion == answer else 0.0")
    with pytest.raises(InputError, match="moved or changed since"):
        compare(warm.results, "sft", before)


@pytest.mark.extended
def test_a_grader_that_stored_replies_do_not_suffice_for_leaves_the_corrected_items_out(warm):
    body = "return [(reply.strip() == gold) * (1 - 0.001 * sum(ids)) for reply, gold, ids in zip(*every)]"
    every = "every = completions, answer, completion_ids\n"
    parameters = "completions, answer, completion_ids, **others"
    warm.task.update(grader=warm.function(every + body, parameters=parameters), reward_input="text")
    before = a_week_later(warm)
    found = compare(warm.results, "sft", before)
    assert (found["counts"]["ungraded"], found["counts"]["paired"], found["items"]) == (CORRECTED, KEPT - CORRECTED, [])


@pytest.mark.extended
def test_a_judge_is_not_asked_again(project, tmp_path):
    with serve_a_rule(tmp_path / "judge") as server:
        project.task.update(grader=server.table(), limit=8)
        before = a_week_later(project, "base")
        found = compare(project.results, "base", before)
        assert (found["counts"]["ungraded"], found["counts"]["paired"]) == (CORRECTED, KEPT - CORRECTED)
        project.task["grader"] = server.table("It names the right colour.")
        project.run()
    with pytest.raises(InputError, match=r"cannot grade stored replies.*import"):
        compare(project.results, "base", before)


def test_what_cannot_be_paired_is_refused_with_a_remedy_and_passes_no_gate(warm):
    before = a_week_later(warm)
    with pytest.raises(InputError, match="Name a train or an eval stage"):
        compare(warm.results, "sft", warm.stage("prove", "sft").folder)
    write_test(warm, [*TEST[:3], *NEW, *((f"{text} box", colour) for text, colour in NEW)])
    warm.config["margin"] = 100
    warm.run()
    found = compare(warm.results, "sft", before, "--require", "no-worse")
    assert (found["code"], found["require"]["outcome"]) == (3, "cannot tell")
    assert "3 items cannot stand for today's 9" in found["require"]["text"]

    warm.task["system"] = "paint"
    warm.run(kinds=["data"])
    assert compare(warm.results, "sft", before, "--require", "no-worse")["code"] == 3, "it has no score yet"
    warm.run()
    with pytest.raises(InputError, match=r"no test item in common.*system message.*import"):
        compare(warm.results, "sft", before)
    assert compare(warm.results, "sft", before, "--require", "no-worse")["code"] == 3

    shutil.rmtree(warm.stage("data", "test").folder)
    with pytest.raises(InputError, match="its test set is not on this machine"):
        compare(warm.results, "sft", before)
    shutil.rmtree(warm.results / "stages")
    with pytest.raises(InputError, match=r"no such folder.*Copy results/stages/"):
        compare(warm.results, "sft", before, "--require", "no-worse")


def test_a_score_on_validation_is_not_paired_with_one_on_the_test_split(warm):
    before = warm.stage("eval", "sft").folder
    write_test(warm, TEST[1:])
    (warm.folder / "test.csv").rename(warm.folder / "validation.csv")
    write_test(warm, NEW)
    warm.task["validation"], warm.config["evaluate_on"] = "validation.csv", "validation"
    warm.run()
    with pytest.raises(InputError, match=r"on the validation split, and .* on the test split"):
        compare(warm.results, "sft", before)


@pytest.mark.extended
def test_a_folder_is_set_against_every_seed_of_the_other_run(warm):
    before = warm.stage("train", "sft").folder
    warm.config["seeds"] = [1, 2]
    row = next(row for row in warm.run().rows if row.run == "sft")
    assert compare(warm.results, "sft", before)["a_score"] == row.score
    assert compare(warm.results, "sft", before, "--seed", 2)["a_score"] == row.seed_scores[1]


@pytest.mark.extended
def test_the_items_that_an_import_trained_on_are_left_out(warm, workers_here):
    invoke("export", "sft", warm.folder / "production", "--results", warm.results)
    warm.runs["production"] = {"method": "import", "adapter": "production"}
    write_test(warm, [*TEST, *tiny.ROWS[1:4]])
    warm.run()
    found = compare(warm.results, "base", "production")
    assert (found["counts"]["trained_on"], found["counts"]["paired"]) == (3, len(TEST))
    text = invoke("compare", "base", "production", "--by", "category", "--results", warm.results).stdout
    assert "Left out: 3 that production trained on." in text
    for run in ("base", "production"):
        assert invoke("show", run, "--results", warm.results, "--html", warm.folder / "page.html").exit_code == 0

    before = warm.stage("eval", "production", seed=None).folder
    write_test(warm, [*TEST[1:], *tiny.ROWS[1:3]])
    warm.run()
    counts = compare(warm.results, "base", before)["counts"]
    assert (counts["trained_on"], counts["paired"], counts["only_b"]) == (2, len(TEST) - 1, 2)


def changed(lost, gained, of=1000):
    """Return the scores of a run that has lost and gained so many items, against `right(of // 2, of=of)`."""
    scores = right(of // 2, of=of)
    scores[0, :lost], scores[0, of - gained :] = 0, 1
    return scores


@pytest.mark.parametrize(
    ("lost", "gained", "require", "outcome", "says"),
    [
        (10, 60, "better", "met", "Passed: sft is better than base."),
        (20, 20, "no-worse", "met", "Passed: sft is at most 2 points worse than base."),
        (0, 0, "better", "cannot tell", "no practical number of items"),
        (50, 60, "better", "cannot tell", "shared items would let it pass"),
        (60, 50, "better", "cannot tell", "shared items would show that it falls short"),
        (100, 100, "no-worse", "cannot tell", "shared items would let it pass"),
        (10, 0, "better", "worse", "Failed: sft is worse than base."),
        (10, 0, "no-worse", "met", "Passed"),
        (35, 10, "no-worse", "worse", "perhaps by more than 2 points"),
        (400, 0, "no-worse", "worse", "Failed: sft is worse than base, by more than 2 points."),
    ],
)
def test_require_says_whether_the_run_is_worse_or_it_cannot_tell(tmp_path, lost, gained, require, outcome, says):
    leaderboard_of(tmp_path, Scored("t", "base", right(500, of=1000)), Scored("t", "sft", changed(lost, gained)))
    result = invoke("compare", "sft", "base", "--require", require, "--results", tmp_path)
    found = compare(tmp_path, "sft", "base", "--require", require)
    assert result.exit_code == found["code"] == (0 if outcome == "met" else 3)
    assert says in found["require"]["text"] == result.stdout.splitlines()[-1]
    assert found["require"]["outcome"] == outcome
    assert compare(tmp_path, "sft", "base")["code"] == 0


def test_the_margin_is_the_pipelines(tmp_path):
    leaderboard_of(tmp_path, Scored("t", "base", right(500, of=1000)), Scored("t", "sft", changed(35, 10)))
    read_manifest(tmp_path).replace(margin=5).write(tmp_path / MANIFEST)
    assert compare(tmp_path, "sft", "base", "--require", "no-worse")["code"] == 0


def test_the_one_seed_that_both_runs_have_does_not_pass_the_gate_for_the_others(tmp_path):
    runs = [Scored("t", "base", right(10)), Scored("t", "sft", right(90, 5, 5)), Scored("t", "old", right(60))]
    leaderboard_of(tmp_path, *runs, Scored("t", "steady", right(90, 91, 89)), Scored("t", "unlucky", right(5, 90, 90)))
    for pair in (("sft", "old"), ("old", "unlucky")):
        found = compare(tmp_path, *pair, "--require", "better")
        assert found["code"] == 3 and "not on all their seeds" in found["require"]["text"]
    assert compare(tmp_path, "steady", "old", "--require", "better")["code"] == 0
    assert compare(tmp_path, "sft", "old", "--require", "better", "--seed", 0)["code"] == 0


def test_a_run_that_a_renamed_pipeline_left_behind_passes_no_gate(tmp_path):
    results = tmp_path / "results"
    for name, run in {"old": Scored("t", "sft", right(90)), "new": Scored("t", "renamed", right(0))}.items():
        leaderboard_of(results / name, Scored("t", "base", right(10)), run)
        read_manifest(results / name).replace(owner="../pipeline.toml").write(results / name / MANIFEST)
    gate = ("sft", "base", "--require", "better")
    assert compare(results, *gate)["code"] == 0, "results may be copied without their pipeline files"
    (tmp_path / "pipeline.toml").write_text('name = "new"')
    assert [compare(folder, *gate)["code"] for folder in (results, results / "old")] == [3, 0]


def test_no_other_seed_or_model_passes_the_gate_for_one_without_a_score(tmp_path):
    runs = [Scored("t", "base", right(10), model="m")]
    runs += [
        Scored("t", "sft", right(90, 90), model="m"),
        Scored("t", "sft", right(0), model="n", rejected="no_reward_variance"),
    ]
    leaderboard_of(tmp_path, *runs)

    def code(*flags):
        return compare(tmp_path, "sft", "base", "--require", "better", *flags)["code"]

    assert (code(), code("--model", "n"), code("--model", "m")) == (3, 3, 0)
    entry = next(entry for entry in read_manifest(tmp_path).entries if entry.label.seed == 1)
    (tmp_path / "records" / entry.record).unlink()
    assert (code("--model", "m"), code("--model", "m", "--seed", 0)) == (3, 0)
    with pytest.raises(InputError, match="no current run matches"):
        compare(tmp_path, "stf", "base", "--require", "better")


@pytest.mark.parametrize("metric", ["mean", "macro_f1"])
def test_by_gives_the_metric_on_each_values_items(warm, metric):
    sources = [["web", " web ", "", "\x1b[2Jmail"][place % 4] for place in range(len(TEST))]
    write_test(warm, TEST, Source=sources)
    warm.task["metric"] = metric
    warm.run()
    items, by_value = shown(warm, "sft"), shown(warm, "sft", "--by", "source")
    assert {each["value"]: each["items"] for each in by_value} == {"web": 10, "": 4, "\x1b[2Jmail": 4}
    for each in by_value:
        own = [item for item in items if (item["row"]["Source"] or "").strip() == each["value"]]
        golds, replies = [item["answer"] for item in own], [item["completion"].strip() for item in own]
        f1 = f1_score(golds, replies, labels=sorted(set(golds)), average="macro")
        assert each["score"] == pytest.approx(np.mean([i["score"] for i in own]) if metric == "mean" else f1, abs=1e-6)
        assert each["interval"][0] <= each["score"] <= each["interval"][1]
    compared = compare(warm.results, "sft", "base", "--by", "Source")["by"]
    assert {each["value"]: each["a_score"] for each in compared} == {each["value"]: each["score"] for each in by_value}
    assert all(each["difference"] == pytest.approx(each["a_score"] - each["b_score"], abs=2e-6) for each in compared)
    for command in (["show", "sft"], ["compare", "sft", "base"]):
        text = invoke(*command, "--by", "Source", "--results", warm.results).stdout
        assert "(empty)" in text and "\x1b" not in text
        with pytest.raises(InputError, match=r"no test row has the column 'sorce'. Did you mean 'Source'"):
            invoke(*command, "--by", "sorce", "--results", warm.results)


def test_by_pools_rare_values_and_gives_no_f1_of_a_class_that_is_absent(warm, monkeypatch):
    monkeypatch.setattr(slices, "MOST_VALUES", 3)
    write_test(warm, TEST, customer=["big"] * 6 + [f"c{number}" for number in range(12)])
    warm.task["metric"] = "f1:red"
    warm.run()
    found = [(each["value"], each["values"], each["items"]) for each in shown(warm, "sft", "--by", "customer")]
    assert found == [("big", 1, 6), (None, 12, 12)]
    assert [each["value"] for each in shown(warm, "sft", "--by", "category") if each["score"] is not None] == ["red"]
    compared = compare(warm.results, "sft", "base", "--by", "category")["by"]
    assert [each["value"] for each in compared if each["interval"]] == ["red"]
    shutil.rmtree(warm.results / "stages")
    with pytest.raises(InputError, match=r"--by: the rows .* are not on this machine"):
        compare(warm.results, "sft", "base", "--by", "category")
