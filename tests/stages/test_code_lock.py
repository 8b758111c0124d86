"""tuneproof's own code counts in a fingerprint through the code lock."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest

from golden import refresh, runs
from golden.executed import Executed
from harness import ROOT, SFT, invoke
from tuneproof.methods.registry import METHODS
from tuneproof.planning import building, data_stages, training_stages
from tuneproof.stages import code_lock
from tuneproof.stages.code_lock import CodeLock, LockedFile, code_identity, is_as_planned, read_code_lock
from tuneproof.storage import digest
from tuneproof.tasks.graders.built_in import GRADERS, MODULES
from tuneproof.workers import runner

WORKERS = {
    name.removeprefix("stages."): f"tuneproof.workers.{name}"
    for name in ("stages.data", "trl.sft", "trl.grpo", "trl.opd", "stages.prove", "stages.evaluate")
}


FINGERPRINTS = """
import json, sys
from pathlib import Path
from tuneproof.cli.main import main
from tuneproof.stages.code_lock import read_code_lock
lock = read_code_lock()
Path(sys.argv.pop(1)).write_text(json.dumps({module: sorted(lock.edits(module)) for module in lock.identities}))
main()
"""


@pytest.mark.extended
def test_the_lock_is_of_todays_source():
    lock = read_code_lock()
    assert list(lock.identities) == refresh.locked_modules(), "Run `make code-lock`."
    assert set().union(*map(lock.edits, lock.identities)) == set(), "Run `make code-lock`."


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(ROOT / "src" / "tuneproof", tmp_path / "copy" / "tuneproof")


def edit(copy, *files, addition="EDITED = 1\n"):
    for file in files:
        (copy / file).write_text((copy / file).read_text() + addition)


def planned(copy, project):
    """Plans with the copy of the source. Returns each stage's folder, and the edits that make the lock stale."""
    project.plan()  # This writes the pipeline file.
    edits = copy.parent / "edits.json"
    command = [sys.executable, "-c", FINGERPRINTS, edits, "plan", project.file, "--results", project.results, "--json"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(copy.parent)})
    stages = {}
    for stage in json.loads(output)["stages"]:
        stages.setdefault((stage["kind"], stage["run"]), []).append(stage["fingerprint"])
    return stages, json.loads(edits.read_text())


@pytest.fixture
def graded(project):
    project.task.update(grader="exact", reward="f1")
    project.runs.update(sft=SFT, grpo={"method": "grpo", "steps": 1})
    return project


def test_an_edit_of_a_reader_the_page_or_an_unused_grader_changes_no_fingerprint(graded, copy):
    before, stale = planned(copy, graded)
    edit(copy, "data/formats/delimited.py", "data/shapes/columns.py", "data/shapes/layout.py", "data/splits/leaks.py")
    edit(copy, "leaderboard/render/page/render.py", "planning/expansion.py")
    edit(copy, "workers/token_tree/tree.py", addition="# A comment.\n'A docstring.'\n")
    assert planned(copy, graded) == (before, stale)

    edit(copy, *(f"tasks/graders/{name}.py" for name in ("numbers", "choices", "patterns", "formulas")))
    edit(copy, "data/shapes/rows/turns.py", "methods/dpo.py", "workers/trl/opd.py")
    assert planned(copy, graded)[0] == before


@pytest.mark.parametrize(
    ("file", "retrained", "rescores_the_base"),
    [
        ("workers/trl/sft.py", {"sft"}, False),
        ("methods/grpo.py", {"grpo"}, False),
        ("tasks/graders/overlap.py", {"grpo"}, False),
        ("tasks/graders/exact.py", set(), True),
        ("workers/models/rendering.py", {"sft", "grpo"}, True),
    ],
    ids=["a trainer", "a method", "the reward's grader", "the task's grader", "the rendering"],
)
def test_an_edit_of_what_a_stage_executes_changes_its_fingerprint(graded, copy, file, retrained, rescores_the_base):
    before = {(stage.recipe.kind, stage.label.run): stage.recipe.fingerprint for stage in graded.plan().stages()}
    edit(copy, file)
    changed = {key for key, (*_, after) in planned(copy, graded)[0].items() if not before[key].startswith(after)}
    assert {run for kind, run in changed if kind == "train"} == retrained
    assert {run for kind, run in changed if kind == "prove"} >= retrained
    assert (("eval", "base") in changed) == rescores_the_base
    assert "data" not in {kind for kind, _ in changed}


def test_a_worker_refuses_a_stage_whose_grader_was_edited_after_planning(graded):
    stage = graded.stage("train", "grpo")
    assert is_as_planned(stage.worker, stage.recipe)
    assert not is_as_planned(stage.worker, stage.recipe.replace(reward=stage.recipe.reward.replace(code="earlier")))


HALVES = """
from math import floor
LIMIT = 1
def half(value, on_a_card=False):
    if on_a_card:
        return floor(value / 2)
    return value / 2
def resumed():
    return 3
"""


@pytest.mark.parametrize(
    ("old", "new", "is_seen"),
    [
        ("    return value / 2", "    result = value * 0.5\n    return result", True),
        ("floor(value / 2)", "floor(value / 3)", False),
        ("    if on_a_card:\n        return floor(value / 2)\n", "", False),
        ("if on_a_card", "if on_a_card and value", False),
        ("from math", "from numpy", False),
        ("return 3", "return 4", False),
        ("LIMIT = 1", "LIMIT = 2", False),
    ],
)
def test_the_golden_runs_speak_only_for_statements_that_they_execute(tmp_path, old, new, is_seen):
    def unchecked(source):
        (file := tmp_path / "halves.py").write_text(source)
        executed = Executed(tmp_path)
        with executed.watching():
            runpy.run_path(str(file))["half"](4)
        return executed.unchecked(file)

    assert (unchecked(HALVES) == unchecked(HALVES.replace(old, new))) == is_seen


OPD_FILE, GRPO_FILE = "workers/trl/opd.py", "workers/trl/grpo.py"


@pytest.mark.parametrize(
    ("unexecuted", "same", "changed", "disagreeing", "renewed"),
    [
        ([], [], [], [], set()),
        ([OPD_FILE], [], [], [], {"trl.opd"}),
        ([OPD_FILE, GRPO_FILE], ["tuneproof.workers.trl.opd"], [], [], {"trl.grpo"}),
        ([OPD_FILE, GRPO_FILE], ["tuneproof"], [], [], set()),
        ([], ["tuneproof"], [], ["trl.opd"], {"trl.opd", "trl.grpo"}),
        ([], [], ["tuneproof.workers.trl.opd"], ["trl.opd"], {"trl.opd"}),
        ([], [], ["tuneproof.workers.trl.sft"], [], {"trl.sft"}),
    ],
    ids=["executed", "not executed", "one is the same", "all is the same", "no cause", "a cause", "named later"],
)
def test_which_identities_a_refresh_renews(unexecuted, same, changed, disagreeing, renewed):
    """The trainers of OPD and GRPO were edited since the last refresh."""
    files = refresh.locked_files(read_code_lock(), Executed(ROOT))
    earlier = {
        name: LockedFile("old", "old", "old" if name in unexecuted else files[name].unchecked)
        for name in (OPD_FILE, GRPO_FILE)
    }
    lock = CodeLock(dict.fromkeys(refresh.locked_modules(), "first"), files | earlier)
    named = map(refresh.files_of, (same, changed))
    reasons = refresh.reasons_to_renew(lock, files, *named, [WORKERS[name] for name in disagreeing])
    assert {name for name, worker in WORKERS.items() if worker in reasons} == renewed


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
    for module in (building, training_stages):
        monkeypatch.setattr(module, "code_identity", lambda worker: upgraded.get(worker) or code_identity(worker))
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
    graders = {module: code_identity(module) for module in MODULES.values()}
    for module in (building, data_stages, training_stages, code_lock):
        monkeypatch.setattr(module, "code_identity", lambda name: graders.get(name) or digest(code_identity(name)))
    trained.run(kinds=("data",))
    # The sweep's other candidate now differs from this finished one in a single field.
    runner.run_stage(trained.stage("train", "swept"), trained.heard)
    trained.runs["grpo"]["start_from"] = "other"

    stages = json.loads(invoke("plan", trained.file, "--results", trained.results, "--json").stdout)["stages"]
    others = [stage for stage in stages if stage["state"] == "todo" and not stage["because_of_version"]]
    assert {stage["run"] for stage in others} == {"grpo"}
    assert {stage["kind"] for stage in others} == {"train", "prove", "eval"}
