"""tuneproof's own code counts in a fingerprint through the code lock."""

import json
import shutil

import pytest

from golden import refresh, runs
from harness import ROOT, SFT, invoke
from tuneproof.methods.registry import METHODS
from tuneproof.planning import building
from tuneproof.stages.code_lock import code_identity, read_code_lock, source_digest
from tuneproof.storage import digest
from tuneproof.tasks.graders.built_in import GRADERS
from tuneproof.workers import runner

WORKERS = {
    name.removeprefix("stages."): f"tuneproof.workers.{name}"
    for name in ("stages.data", "trl.sft", "trl.grpo", "trl.opd", "stages.prove", "stages.evaluate")
}


@pytest.mark.extended
def test_the_lock_is_of_todays_source():
    locked = {worker: entry["source"] for worker, entry in read_code_lock().items()}
    assert locked == {worker: source_digest(worker) for worker in refresh.workers()}, "Run `make code-lock`."


@pytest.mark.parametrize(
    ("file", "addition", "changed"),
    [
        ("workers/token_tree/tree.py", "# A comment.\n'A docstring.'\n", set()),
        ("leaderboard/render/tables.py", "x = 1\n", set()),
        ("workers/progress.py", "x = 1\n", set()),
        ("proof/claims.py", "x = 1\n", {"prove", "evaluate"}),
        ("methods/new.py", "x = 1\n", {"prove"}),
        ("methods/opd.py", "x = 1\n", {"prove", "trl.opd"}),
        # Every training opens its task's environment, and a target's scorer may be a built-in grader.
        ("tasks/graders/numbers.py", "x = 1\n", {"trl.sft", "trl.grpo", "trl.opd", "evaluate"}),
        ("data/formats/workbook.py", "x = 1\n", {"data"}),
        ("methods/dpo.py", "x = 1\n", {"prove"}),
        ("workers/sampling/vllm_constraint.py", "x = 1\n", {"trl.sft", "trl.grpo", "trl.opd", "prove", "evaluate"}),
        ("workers/trl/opd.py", "x = 1\n", {"trl.opd"}),
        ("workers/token_tree/tree.py", "x = 1\n", {"trl.sft", "trl.grpo", "trl.opd", "prove", "evaluate"}),
    ],
)
def test_an_edit_that_the_lock_does_not_know_counts_for_the_workers_that_run_it(tmp_path, file, addition, changed):
    shutil.copytree(ROOT / "src" / "tuneproof", tmp_path / "tuneproof")
    with (tmp_path / "tuneproof" / file).open("a") as source:
        source.write(addition)
    edited = {name for name, worker in WORKERS.items() if code_identity(worker, tmp_path) != code_identity(worker)}
    assert edited == changed


@pytest.mark.parametrize(
    ("named", "disagreeing", "renewed"),
    [
        ([], [], set()),
        ([], ["workers.trl.opd"], WORKERS.keys() - {"trl.sft"}),
        (["workers.trl.opd"], ["workers.trl.opd", "workers.stages.evaluate"], {"trl.opd", "evaluate"}),
        (["tasks.graders.numbers"], [], {"trl.sft", "trl.grpo", "trl.opd", "evaluate"}),
    ],
    ids=["all agree", "no cause is named", "the cause is named", "named after an earlier refresh"],
)
def test_which_identities_a_refresh_renews(named, disagreeing, renewed):
    """Every worker but SFT's was edited since the last refresh."""
    lock = {worker: {"source": "old", "identity": "first"} for worker in WORKERS.values()}
    lock[WORKERS["trl.sft"]]["source"] = "new"
    modules = ([f"tuneproof.{name}" for name in names] for names in (named, disagreeing))
    entries = refresh.refreshed(lock, dict.fromkeys(lock, "new"), *modules)
    assert {name: entries[worker] for name, worker in WORKERS.items()} == {
        name: {"source": "new", "identity": "new" if name in renewed else "first"} for name in WORKERS
    }


@pytest.mark.extended
def test_the_golden_runs_have_every_method_and_every_grader_of_answers(tmp_path):
    trained = {(run["method"], run.get("backend", "trl")) for run in (runs.ON_TRL | runs.ON_VERL).values()}
    assert trained == {(name, backend) for name, method in METHODS.items() for backend in method.backends}
    runs.add_tasks_with_other_keys(project := runs.golden_project(tmp_path))
    of_tasks = {task["grader"] for task in project.config["tasks"].values() if "grader" in task}
    assert runs.ANSWERS.keys() | of_tasks == {name for name, grader in GRADERS.items() if grader.needs_answers}


def test_golden_results_agree_within_rounding_and_no_further():
    stored = {"loss": [2.0, 1.0], "completions": "abc"}
    assert refresh.differences(stored, {"loss": [2.00001, 1.0], "completions": "abc"}) == []
    assert refresh.differences(stored, {"loss": [2.0, 1.01], "completions": "abd"}) == ["loss", "completions"]
    assert refresh.differences(stored, {"loss": [2.0]}) == ["loss", "completions"]


def test_plan_says_when_tuneproofs_version_is_the_reason_also_for_what_follows(trained, monkeypatch):
    trained.task["validation_size"] = 9
    trained.runs["opd"]["learning_rate"] = [1e-2, 2e-2]
    trained.run()
    upgraded = {WORKERS["trl.sft"]: "0" * 64}
    monkeypatch.setattr(building, "code_identity", lambda worker: upgraded.get(worker) or code_identity(worker))
    trained.runs["grpo"]["group_size"] = 4

    plan = ("plan", trained.file, "--results", trained.results)
    todo = [stage for stage in json.loads(invoke(*plan, "--json").stdout)["stages"] if stage["state"] == "todo"]
    by_version = {(stage["kind"], stage["run"]) for stage in todo if stage["because_of_version"]}
    expected = {(kind, run) for kind in ("train", "prove", "eval") for run in ("sft", "opd")}
    assert by_version == expected | {("choose", "opd")}
    text = invoke(*plan).stdout
    assert "only because this version of tuneproof may compute them differently" in text
    assert "settings.group_size: 8 -> 4" in text


def test_plan_tells_the_users_edits_from_an_upgrade(trained, monkeypatch):
    trained.task["validation_size"] = 9
    trained.runs.update(swept=SFT | {"steps": 2, "learning_rate": [1e-3, 2e-3]}, other=SFT | {"steps": 1})
    trained.run()
    for module in (building, runner):
        monkeypatch.setattr(module, "code_identity", lambda worker: digest(code_identity(worker)))
    trained.run(kinds=("data",))
    # The sweep's other candidate now differs from this finished one in a single field.
    runner.run_stage(trained.stage("train", "swept"), trained.heard)
    trained.runs["grpo"]["start_from"] = "other"

    stages = json.loads(invoke("plan", trained.file, "--results", trained.results, "--json").stdout)["stages"]
    others = [stage for stage in stages if stage["state"] == "todo" and not stage["because_of_version"]]
    assert {stage["run"] for stage in others} == {"grpo"}
    assert {stage["kind"] for stage in others} == {"train", "prove", "eval"}
