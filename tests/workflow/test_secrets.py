"""A command's arguments, which may hold a key, are in nothing that is stored."""

import json

import pytest

from harness import GRPO, invoke
from tuneproof.records.files import read_manifest, read_record
from tuneproof.storage import digest

KEY = "sk-not-a-real-key"
COMMAND = f"command:sh check.sh --key {KEY}"


def holders(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "pipeline.toml"]
    return [path.name for path in files if KEY.encode() in path.read_bytes()]


def test_a_swept_command_or_path_is_named_by_its_place(warm):
    (warm.folder / "check.sh").write_text("grep -q red answer.txt")
    by_path = f"{warm.folder}/{warm.function('return len(completion)')}"
    warm.task.update(executes_output=False, validation="validation.csv")
    (warm.folder / "validation.csv").write_text("question,answer\nred cat,red\n")
    rewards = [COMMAND, {f"{COMMAND}2": 1.0, "exact": 0.5}, by_path]
    warm.runs["grpo"] = GRPO | {"steps": 1, "batch_size": 1, "start_from": "base", "reward": rewards}
    del warm.runs["sft"]
    warm.run()
    assert {entry.label.variant for entry in read_manifest(warm.published).entries} == {
        None,
        'reward = "command 1"',
        'reward = {"command 2": 1.0, "exact": 0.5}',
        'reward = "file 1:score"',
    }
    assert holders(warm.folder) == []


def test_a_command_in_an_earlier_versions_record_stays_out_of_the_tables(trained):
    path = next(path for path in (trained.published / "records").iterdir() if read_record(path).training)
    body = json.loads(path.read_text())
    del body["digest"]
    body["label"]["variant"] = "reward = " + json.dumps(f'command:sh "check.sh" --key "{KEY}"')
    old = path.with_name(f"{'0' * 16}-{digest(body)[:16]}.json")
    old.write_text(json.dumps(body | {"digest": digest(body)}))
    invoke("leaderboard", "--results", trained.results)
    assert old.name in (trained.published / "leaderboard.json").read_text()
    assert holders(trained.results) == [old.name]


@pytest.mark.extended
def test_a_failing_command_leaves_no_key_in_any_log(warm):
    (warm.folder / "check.sh").write_text('echo "unknown arguments: $*"; exit 2')
    warm.task["executes_output"] = False
    warm.runs["grpo"] = GRPO | {"reward": COMMAND}
    result = warm.command()
    assert (result.returncode, "check.sh" in result.stderr, KEY in result.stderr) == (2, True, False)
    assert holders(warm.folder) == []
