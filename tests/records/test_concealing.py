"""Nothing that is published confirms a guess of a prompt, a label or a secret, and earlier records can be rewritten."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boards import RELEASED, Scored, leaderboard_of
from harness import SFT, Project, invoke, snapshot, verify
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.records.concealing import concealed
from tuneproof.records.files import RecordStore, read_manifest, read_record
from tuneproof.records.runs import current_runs
from tuneproof.stages.scores import Scores
from tuneproof.storage import digest

HASH = re.compile(r"\b[0-9a-f]{16,64}\b")


def published_text(*folders):
    return "\n".join(path.read_text() for folder in folders for path in folder.rglob("*") if path.is_file())


def private_hashes(project):
    """Return the hashes that the stage folders have of the items, the data, the variables and the command."""
    found = set()
    for stage in project.plan().stages():
        recipe = stage.recipe.plain()
        if stage.recipe.kind == "data":
            found |= set(HASH.findall(json.dumps(recipe | {"code": None})))
        elif stage.recipe.kind == "eval" and stage.receipt():
            found |= {*Scores.read(stage.folder / "scores.json").items, *HASH.findall(json.dumps(recipe["grader"]))}
    return found


def leaked(project):
    text = published_text(project.published)
    return {private for private in private_hashes(project) if private[:16] in text}


def standings(folder):
    """Return all of the leaderboard but the names of the records."""
    return re.sub(r"-[0-9a-f]{16}\.json", "", build_leaderboard(folder).board.model_dump_json())


def shown(project):
    commands = (["show", "sft"], ["compare", "sft", "base"])
    return [
        invoke(*command, "--task", "colours", "--results", project.results, "--json").stdout for command in commands
    ]


@pytest.fixture(scope="module")
def _private(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("private") / "demo", model)
    lines = (project.folder / "test.csv").read_text().splitlines()
    (project.folder / "some.csv").write_text("\n".join([*lines[:8], "find a hat,red", "find a cup,blue"]))
    (project.folder / "check.sh").write_text("grep -q red answer.txt")
    project.task.update(baseline="majority")
    command = {"grader": "command:sh check.sh --pin 1234", "variables": ["HOME"], "executes_output": False}
    project.config["tasks"]["some"] = project.task | {"test": "some.csv"} | command
    project.runs["sft"] = dict(SFT)
    project.run()
    return project


@pytest.fixture
def private(_private, tmp_path):
    """Two tasks that share seven test items, of which one is graded by a command with a secret and a variable."""
    return _private.copy(tmp_path / "demo")


@pytest.fixture
def earlier(private, monkeypatch):
    """The same, with the records and the manifest of format 1."""
    shutil.rmtree(private.published)
    with monkeypatch.context() as patch:
        patch.setattr("tuneproof.records.publishing.concealed", lambda record: record)
        private.run()
    manifest = read_manifest(private.published).model_copy(update={"format": 1, "shared_items": None})
    manifest.write(private.published / "manifest.json")
    return private


def test_no_plain_hash_of_an_item_of_the_data_or_of_a_secret_is_published(private):
    assert len(private_hashes(private)) > 25 and leaked(private) == set()


def test_a_record_s_order_does_not_give_the_labels_away(private):
    run = next(run for run in current_runs(private.published) if run.entry.label.run == "majority")
    stage = next(private.results.glob(f"stages/*-{run.entry.eval[:16]}"))
    lines = list(map(json.loads, (stage / "completions.jsonl").read_text().splitlines()))
    published = list(run.scores.items.values())
    assert sorted(published) == sorted(line["score"] for line in lines)
    for order in (lines, sorted(lines, key=lambda line: line["id"]), sorted(lines, key=lambda line: line["prompt"])):
        assert [line["score"] for line in order] != published


def test_another_machine_gets_the_same_ids_from_the_same_data_and_none_of_them_from_the_prompts_alone(warm):
    def ids():
        shutil.rmtree(warm.results)
        warm.run()
        return list(next(current_runs(warm.published)).scores.items)

    here = list(next(current_runs(warm.published)).scores.items)
    warm.runs.clear()
    assert ids() == here
    test = warm.folder / "test.csv"
    test.write_text(test.read_text().replace(",red", ",blue", 1))
    assert not set(ids()) & set(here)


def test_answers_that_one_item_each_has_are_not_published_as_classes(project):
    rows = [f"see cat {number},none" for number in range(12)] + ["find hat,Ada Byron", "find cup,Alan Mathison"]
    (project.folder / "test.csv").write_text("\n".join(["text,category", *rows]))
    del project.task["train"]
    project.run()
    assert "Ada Byron" not in published_text(project.published)


def test_tables_of_earlier_records_hold_no_plain_hash(earlier):
    shutil.move(earlier.published / "records", earlier.folder)
    assert leaked(earlier) == set()


@pytest.mark.parametrize("has_stages", [True, False])
def test_earlier_records_are_rewritten_as_a_run_would_write_them(_private, earlier, tmp_path, has_stages):
    before, items = standings(earlier.published), shown(earlier)
    assert before == standings(_private.published) and leaked(earlier)
    assert "--upgrade" in invoke("leaderboard", "--results", earlier.results).stderr
    if not has_stages:
        shutil.move(earlier.results / "stages", tmp_path)
    result = invoke("leaderboard", "--results", earlier.results, "--upgrade")
    assert (result.exit_code, result.stderr) == (0, "")
    assert invoke("leaderboard", "--results", earlier.results, "--check").exit_code == 0
    if not has_stages:
        shutil.move(tmp_path / "stages", earlier.results)
    assert read_manifest(earlier.published) == read_manifest(_private.published)
    assert read_manifest(earlier.published).shared_items == {"colours": {"some": 7}, "some": {"colours": 7}}
    assert (standings(earlier.published), shown(earlier), leaked(earlier)) == (before, items, set())
    assert verify(earlier.results)[0] == 0


def test_a_fresh_clone_keeps_the_count_of_shared_items(private):
    before = standings(private.published)
    shutil.rmtree(private.results / "stages")
    private.run(kinds=())
    assert standings(private.published) == before


@pytest.mark.parametrize("step", range(9))
def test_a_rewriting_that_is_cut_short_loses_nothing(tmp_path, monkeypatch, step):
    folder = shutil.copytree(RELEASED, tmp_path / "shapes")
    before, steps = standings(folder), iter(range(step))

    def until_the_step(change):
        def changed(path, *arguments, **options):
            if (change.__name__ == "replace" or path.suffix == ".json") and next(steps, None) is None:
                raise OSError("power cut")
            return change(path, *arguments, **options)

        return changed

    with monkeypatch.context() as patch, pytest.raises(OSError, match="power cut"):
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, until_the_step(getattr(Path, name)))
        invoke("leaderboard", "--results", folder, "--upgrade")
    assert standings(folder) == before
    assert invoke("leaderboard", "--results", folder, "--upgrade").exit_code == 0
    assert [read_record(path).format for path in RecordStore(folder).paths] == [2] * 4
    text = published_text(folder)
    for record in map(read_record, RecordStore(RELEASED).paths):
        assert not any(old in text for old in (*record.scores.items, record.recipes["eval_data"]["source"]["content"]))
    assert standings(folder) == before


def test_an_edited_record_is_not_given_a_new_digest(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "shapes")
    record = RecordStore(folder).paths[0]
    record.write_text(record.read_text().replace(": 1.0", ": 0.0", 1))
    before = snapshot(folder)
    result = invoke("leaderboard", "--results", folder, "--upgrade")
    assert (result.exit_code, record.name in result.stderr, snapshot(folder)) == (3, True, before)


def test_the_first_release_s_commands_and_paths_leave_its_labels(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "shapes")
    manifest = json.loads((folder / "manifest.json").read_text())
    rewards = ["command:sh a.sh --key sk-123", "command:sh a.sh --key sk-456", "/home/ada/r.py:score"]
    for entry, reward in zip(manifest["entries"][1:], rewards, strict=True):
        path = folder / "records" / entry["record"]
        body = json.loads(path.read_text())
        del body["digest"]
        entry["label"]["variant"] = body["label"]["variant"] = f"reward = {json.dumps(reward)}"
        entry["record"] = f"{path.name[:16]}-{digest(body)[:16]}.json"
        path.rename(path.with_name(entry["record"])).write_text(json.dumps(body | {"digest": digest(body)}))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert invoke("leaderboard", "--results", folder, "--upgrade").exit_code == 0
    assert not re.search("sk-123|sk-456|/home/ada", published_text(folder))
    variants = [entry.label.variant for entry in read_manifest(folder).entries[1:]]
    assert variants == ['reward = "command 1"', 'reward = "command 2"', 'reward = "file 3"']


@given(st.dictionaries(st.binary(min_size=8, max_size=8).map(bytes.hex), st.tuples(*[st.floats(0, 1)] * 2), min_size=1))
def test_two_runs_on_one_test_set_still_pair_item_by_item(scores):
    records = [run.record for run in current_runs(RELEASED)][-2:]
    first, second = (
        concealed(
            record.model_copy(update={"scores": Scores(items={key: pair[side] for key, pair in scores.items()})})
        ).scores.items
        for side, record in enumerate(records)
    )
    assert list(first) == list(second) and not first.keys() & scores.keys()
    assert sorted((first[key], second[key]) for key in first) == sorted(scores.values())


def test_the_order_of_the_items_changes_no_figure(tmp_path):
    scores = np.random.default_rng(0).random((3, 100)) < 0.5
    first, second = (
        leaderboard_of(tmp_path / name, Scored("t", "lone", ordered)).board.conclusions
        for name, ordered in {"first": scores, "second": scores[:, np.argsort(scores[0])]}.items()
    )
    assert first == second
