"""`init`, `grade` and `check`."""

import json
import subprocess
import sys
import tomllib

import pytest

from harness import GRPO, invoke, snapshot
from tuneproof.errors import InputError
from tuneproof.workflow.launch import checked_plan


def check(project, *flags):
    command = [sys.executable, "-m", "tuneproof", "check", project.file.name, *flags]
    return subprocess.run(command, cwd=project.folder, capture_output=True, text=True)


def test_init_writes_a_pipeline_that_plans_and_never_overwrites_one(tmp_path):
    assert invoke("init", tmp_path / "démo 1").exit_code == 0
    plan = checked_plan(tmp_path / "démo 1", tmp_path / "results")[0]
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
    assert (task["train"], task["grader"], task["baseline"]) == ("../my data.jsonl", grader, "majority")
    assert all(answer in task["system"] for answer in answers)
    assert checked_plan(tmp_path / "new", tmp_path / "results")[0].pending()


def test_init_writes_nothing_for_data_that_it_cannot_read(tmp_path):
    (tmp_path / "data.csv").write_text("question,gold\na,1\n")
    with pytest.raises(InputError, match="Name their column with --answer"):
        invoke("init", tmp_path / "new", "--data", tmp_path / "data.csv")
    assert not (tmp_path / "new").exists()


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
