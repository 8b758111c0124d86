"""`init`, `grade` and `check`."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from harness import GRPO, invoke, snapshot
from tuneproof.errors import InputError
from tuneproof.workflow.rounds import Rounds


def check(project, *flags):
    command = [sys.executable, "-m", "tuneproof", "check", project.file.name, *flags]
    return subprocess.run(command, cwd=project.folder, capture_output=True, text=True)


def test_init_writes_a_pipeline_that_plans_and_never_overwrites_one(tmp_path):
    assert invoke("init", tmp_path / "démo 1").exit_code == 0
    plan = Rounds(tmp_path / "démo 1", tmp_path / "results").plan
    assert {target.method for target in plan.runs} >= {"sft", "grpo", "opd"}
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="is there already"):
        invoke("init", tmp_path / "démo 1")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("answers", "grader"),
    [
        (["1,200", "-3", "4.5"], "number"),
        (["007", "12"], "exact"),
        (["A", "C"], "choice"),
        (['{"a": 1}', "[2]"], "json"),
        ([r"\frac{1}{2}", "3"], "math"),
        (['say "hi"\x7f', "back\\slash\n[runs.x]"], "exact"),
    ],
)
def test_init_fits_the_task_to_the_users_file(tmp_path, answers, grader):
    rows = [{'the "ask"': f"question {number}", "gold": answers[number % len(answers)]} for number in range(30)]
    (data := tmp_path / "my data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    invoke("init", tmp_path / "new", "--data", data, "--prompt", 'the "ask"', "--answer", "gold")
    task = tomllib.loads((tmp_path / "new" / "pipeline.toml").read_text())["tasks"]["my data"]
    assert (task["train"], task["grader"], task["baseline"]) == ("../my data.jsonl", grader, ["majority", "words"])
    assert all(answer in task["system"] for answer in answers)
    assert Rounds(tmp_path / "new", tmp_path / "results").plan.pending()


@pytest.mark.parametrize(
    ("answer", "grader", "why"),
    [
        (lambda n: {"city": f"town {n}", "days": n % 3}, "json_fields", "JSON"),
        (lambda n: f"the Mill {n}", "f1", "short text"),
        (lambda n: f"A meal costs ${n} to $90 at the mill by the river.", "chrf", "long text"),
        (lambda n: f"河边的第{n}家餐馆", "chrf", "without spaces"),
        (lambda n: f"AB-{n}", "exact", "codes"),
        (lambda n: f"({'ABCDEFGHIJKL'[n % 12]})", "choice", "letters"),
        (lambda n: "YN"[n % 2], "exact", "2 classes"),
        (lambda n: [f"mill {n}", f"the old mill {n}"], "f1", "Any text of a list counts"),
        (lambda n: [f"mill {n}"] if n % 2 else f"barn {n}", "f1", "Any text of a list counts"),
        (lambda n: {"value": f"mill {n}", "aliases": [f"old mill {n}"]}, "f1", "Any text of a list counts"),
        (lambda n: json.dumps([f"mill {n}", f"barn {n}"]), "json_fields", "JSON"),
        (lambda n: [f"tag {n % 3}", f"tag {3 + n % 4}"], "labels", "sets of labels"),
        (lambda n: [f"name {n}"] if n else [], "json_fields", "JSON"),
        (lambda n: [n, n + 1], "json_fields", "JSON"),
    ],
)
def test_init_picks_the_grader_from_the_answers_and_says_why(tmp_path, model, answer, grader, why):
    rows = [{"question": f"see {number}", "answer": answer(number)} for number in range(20)] * 4
    (data := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    said = invoke("init", tmp_path / "new", "--data", data, "--model", model).stdout
    assert re.search(f"The grader is `{grader}`. The answers are .*{why}", said), said
    assert Rounds(tmp_path / "new", tmp_path / "results").plan.pending()
    assert tomllib.loads((tmp_path / "new" / "pipeline.toml").read_text())["tasks"]["a"]["grader"] == grader


@pytest.mark.parametrize(("rows", "validation"), [(60, 6), (400, 40), (5000, None)])
def test_init_writes_a_fair_comparison_and_says_how_long_it_takes(tmp_path, model, rows, validation):
    (data := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"see {n},c{n % 12}\n" for n in range(rows)))
    said = invoke("init", tmp_path / "new", "--data", data, "--model", model).stdout
    assert re.search(r"It should take about \d+ (s|min) here", said), said
    written = tomllib.loads((tmp_path / "new" / "pipeline.toml").read_text())
    task, runs = written["tasks"]["a"], written["runs"]
    assert 0 < task["validation_size"] < 1 and 0 < task["test_size"] < 1
    assert task["baseline"] == ["majority", "words"]
    assert (runs["sft"], runs["grpo"]["start_from"], "dpo" in runs) == ({"method": "sft"}, "sft", False)
    assert runs["few_shot"] == {"method": "prompt", "constraint": {"choice": sorted(f"c{n}" for n in range(12))}}
    plan = Rounds(tmp_path / "new", tmp_path / "results").plan
    sizes = {stage.label.split: stage.outline.size for stage in plan.data.values()}
    assert sizes["test"] == pytest.approx(min(200, rows / 5), rel=0.2)
    assert sizes["validation"] == pytest.approx(validation, rel=0.2) if validation else 36 <= sizes["validation"] <= 550
    assert 1.5 < plan.budget / plan.races[0].least_budget < 3


def test_init_takes_a_budget_and_adds_dpo_for_preference_pairs(tmp_path, model):
    rows = [{"prompt": f"see {n}", "chosen": f"the mill {n}", "rejected": "no"} for n in range(40)]
    (data := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match=r"--budget: got '20'.* with its unit"):
        invoke("init", tmp_path / "new", "--data", data, "--model", model, "--budget", "20")
    said = invoke("init", tmp_path / "new", "--data", data, "--model", model, "--budget", "2h").stdout
    written = tomllib.loads((tmp_path / "new" / "pipeline.toml").read_text())
    assert (written["budget"], written["runs"]["dpo"]["start_from"]) == ("2h", "sft") and "120 min" in said
    assert written["runs"]["few_shot"] == {"method": "prompt"}
    said = invoke("init", tmp_path / "short", "--data", data, "--model", model, "--budget", "5s").stdout
    assert "cannot give each run a fair try" in said


def test_init_describes_a_test_file_only_where_it_differs(tmp_path, model):
    for name, size in {"a.jsonl": 30, "b.jsonl": 2}.items():
        rows = [{"text": f"{name} {n}", "intent": "go", "slots": {"city": f"town {n}"}} for n in range(size)]
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = ["--data", tmp_path / "a.jsonl", "--test", tmp_path / "b.jsonl"]
    said = invoke("init", tmp_path / "new", *files, "--answer", "slots", "--model", model).stdout
    assert said.count("unused: intent") == 1 and "b.jsonl is read in the same way" in said and "warning" not in said


def test_init_writes_nothing_for_data_that_it_cannot_read(tmp_path):
    (tmp_path / "data.csv").write_text("question,gold\na,1\n")
    with pytest.raises(InputError, match="Name their column with --answer"):
        invoke("init", tmp_path / "new", "--data", tmp_path / "data.csv")
    assert not (tmp_path / "new").exists()


def test_without_a_pipeline_file_the_remedy_is_a_flag(tmp_path):
    (data := tmp_path / "data.csv").write_text("Message,Team\nWhere is my parcel?,delivery\n")
    for command in (["init", tmp_path / "new", "--data", data], ["examples", data]):
        with pytest.raises(InputError, match=r"Name its column with `--prompt \.\.\.`"):
            invoke(*command)


def test_grade_prints_each_line_with_its_score(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(
        '{"completion": "$1,200.", "answer": 1200}\n{"completion": "", "answer": "1"}\n'
    )
    lines = invoke("grade", file, "--grader", "number").stdout.splitlines()
    assert list(map(json.loads, lines)) == [
        {"completion": "$1,200.", "answer": 1200, "score": 1},
        {"completion": "", "answer": "1", "score": 0},
    ]
    with pytest.raises(InputError, match=r"--grader: unknown grader 'numbr'\. Did you mean 'number'"):
        invoke("grade", file, "--grader", "numbr")
    file.write_text('{"completion": "1", "answer": "1"}\n{"completion": "1"}\n')
    with pytest.raises(InputError, match="line 2: there is no 'answer'"):
        invoke("grade", file)


def test_grade_takes_any_text_of_a_list_unless_the_grader_compares_json(tmp_path):
    def scores(grader):
        return [json.loads(line)["score"] for line in invoke("grade", file, "--grader", grader).stdout.splitlines()]

    rows = [{"completion": text, "answer": ["grey", "light gray"]} for text in ("light gray", "gray", '["grey"]')]
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert scores("exact") == [1, 0, 0]
    assert scores("f1") == pytest.approx([1, 2 / 3, 1])
    assert scores("json_fields") == pytest.approx([0, 0, 2 / 3])
    file.write_text('{"completion": "a", "answer": []}\n')
    with pytest.raises(InputError, match="line 1: there is no 'answer'"):
        scores("chrf")


def test_check_shows_the_loss_mask_and_the_signal_and_writes_nothing(warm):
    warm.runs.update(grpo=GRPO, flat=GRPO | {"reward": warm.function("return 0")})
    before = snapshot(warm.results)
    done = check(warm, "--sample")
    assert done.returncode == 0, done.stderr
    assert "train: 72 of 72 golds pass; an empty answer fails on 72 of 72" in done.stdout
    assert "<end> assistant[[green <end>]]" in done.stdout
    informative, flat = done.stdout.split("grpo, sampled from its parent")[1].split("flat, sampled from its parent")
    assert "GRPO would have signal" in informative
    assert "no signal from here. no_reward_variance: all 16 groups were all-wrong" in flat
    assert snapshot(warm.results) == before


@pytest.mark.extended
def test_check_names_each_kind_of_row_that_the_grader_gets_wrong(project):
    body = "return prompt == 'see green cat' or (completion == answer and prompt != 'drop a blue car')"
    project.task.update(grader=project.function(body), max_new_tokens=1)
    done = check(project)
    assert done.returncode == 2
    assert "train.csv, line 73: its gold does not pass the grader" in done.stderr
    assert "train.csv, line 2: an empty answer passes the grader" in done.stderr
    assert "72 of 72 replies would be cut off" in done.stdout


def test_without_the_trl_extra_check_gives_one_remedy_for_rendering_and_sampling(project, tmp_path, monkeypatch):
    monkeypatch.setattr("tuneproof.cli.check.for_trainers", lambda: "trl")
    monkeypatch.setenv("TUNEPROOF_ENVS", str(tmp_path / "envs"))
    remedy = "Run `make setup`, or install tuneproof with its `trl` extra."
    done = invoke("check", project.file, "--results", project.results)
    assert done.exit_code == 0 and f"transformers is not installed here. {remedy}" in done.stdout
    with pytest.raises(InputError, match=f"--sample loads the model. {remedy}"):
        invoke("check", project.file, "--results", project.results, "--sample")
