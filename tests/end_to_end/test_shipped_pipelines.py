"""The pipelines in pipelines/ and their committed results agree with each other and with today's code."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
import tomli_w

from harness import ROOT, invoke, verify
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.planning.planner import expand
from tuneproof.records.files import RecordStore, pipeline_folders

RESULTS, SUITE = ROOT / "results", ROOT / "pipelines" / "suite"


def test_the_committed_results_open_whole():
    assert invoke("leaderboard", "--results", RESULTS, "--check").exit_code == 0
    code, runs = verify(RESULTS)
    assert code == 0 and {run["task"] for run in runs} >= {"sums", "intents", "slots", "descriptions", "shapes"}


@pytest.mark.parametrize("folder", pipeline_folders(RESULTS), ids=lambda folder: folder.name)
def test_the_committed_tables_are_todays_and_complete(folder):
    board, stored = build_leaderboard(folder).board.plain(), json.loads((folder / "leaderboard.json").read_text())
    assert stored | {"written_by": board["written_by"]} == board, "Run `tuneproof leaderboard`."
    assert board["superseded"] == board["unfinished"] == []


def test_the_committed_quickstart_is_of_todays_recipes(tmp_path):
    pipeline = tomllib.loads((ROOT / "pipelines" / "quickstart" / "pipeline.toml").read_text())
    (file := tmp_path / "pipeline.toml").write_text(tomli_w.dumps(pipeline | {"device": "cpu", "container": "none"}))
    plan, records = expand(file, tmp_path / "results"), RecordStore(RESULTS / "quickstart")
    stale = [
        str(run.label)
        for run in plan.runs
        if not records.find(run.prove and run.prove.recipe.fingerprint, run.eval.recipe.fingerprint)
    ]
    assert plan.runs and stale == [], "Run `make run` on a CPU, delete the superseded records, and commit the rest."


def test_the_snips_script_gives_each_request_its_slots(tmp_path):
    pieces = [{"text": "Rain in "}, {"text": "Tromsø", "entity": "city"}, {"text": "? "}]
    for intent in ("BookRestaurant", "GetWeather", "RateBook"):
        (tmp_path / intent).mkdir()
        for name, count in ((f"train_{intent}_full.json", 2), (f"validate_{intent}.json", 1)):
            (tmp_path / intent / name).write_text(json.dumps({intent: [{"data": pieces}] * count}))
    command = [sys.executable, SUITE / "prepare_snips.py", tmp_path, "--to", tmp_path / "out"]
    output = subprocess.check_output(command, text=True)
    assert re.findall(r"(\w+)\.jsonl: (\d+) rows", output) == [("train", "6"), ("test", "3")]
    row = json.loads((tmp_path / "out" / "test.jsonl").read_text().splitlines()[1])
    assert row == {"text": "Rain in Tromsø?", "intent": "GetWeather", "slots": {"city": "Tromsø"}}


def test_the_six_intents_script_splits_by_intent(tmp_path):
    rows = "".join(f'"message\n{n}",{name}\n' for n in range(30) for name in ("change_pin", "card_arrival", "other"))
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text(f"text,category\n{rows}")
    script = ROOT / "benchmarks" / "six-intents" / "prepare.py"
    output = subprocess.check_output([sys.executable, script, tmp_path, "--to", tmp_path / "out"], text=True)
    assert re.findall(r"(\w+)\.csv: (\d+) rows", output) == [("train", "10"), ("validation", "50"), ("test", "60")]
    assert (tmp_path / "out" / "test.csv").read_text().count(",delivery") == 30


def test_the_suite_has_the_candidates_that_won_its_tuning():
    def best_by_method(rows):
        ranked = [row for row in rows if row["role"] == "ranked" and row["run"] not in ("base", "warmup")]
        return {(row["task"], row["method"]): row["run"] for row in sorted(ranked, key=lambda row: row["score"])}

    tuned, final = (json.loads((RESULTS / name / "leaderboard.json").read_text()) for name in ("suite-tuning", "suite"))
    winners = best_by_method(tuned["rows"])
    assert len(winners) == 16
    tables = [tomllib.loads((SUITE / name).read_text())["runs"] for name in ("tuning.toml", "pipeline.toml")]
    for (task, method), winner in winners.items():
        runs = [row["run"] for row in final["rows"] if (row["task"], row["method"]) == (task, method)]
        assert tables[0][winner] | {"tasks": None} in [tables[1][run] | {"tasks": None} for run in runs]


@pytest.mark.extended
def test_the_suite_for_gpus_plans_without_one(tmp_path):
    pipeline = tomllib.loads((ROOT / "pipelines" / "suite-gpu" / "pipeline.toml").read_text())
    intent = pipeline["tasks"]["intents"]["filter"]["category"]
    rows = {
        "intents": lambda n: {"text": f"message {n}", "category": intent[n % len(intent)]},
        "slots": lambda n: {"text": f"table for {n}", "slots": {"size": str(n)}},
        "descriptions": lambda n: {"mr": f"name[{n}]", "ref": f"It is called {n}."},
        "gsm8k": lambda n: {"question": f"Twice {n}?", "answer": f"Double it.\n#### {2 * n}"},
        "arc": lambda n: {"query": f"Question {n}", "choices": ["yes", "no"], "gold": n % 2},
    }
    for name, task in pipeline["tasks"].items():
        for split, numbers in {"train": range(300), "test": range(300, 320)}.items():
            if split in task:
                task[split] = f"{name}-{split}.jsonl"
                (tmp_path / task[split]).write_text("".join(json.dumps(rows[name](n)) + "\n" for n in numbers))
    (file := tmp_path / "pipeline.toml").write_text(tomli_w.dumps(pipeline | {"container": "none"}))
    result = invoke("plan", file, "--results", tmp_path / "results", "--json")
    trainings = [stage for stage in json.loads(result.stdout)["stages"] if stage["kind"] == "train"]
    assert len({(stage["model"], stage["task"], stage["seed"]) for stage in trainings}) == 3 * 4 * 4, "one seed tunes"
