"""`clean`, `verify` and `export` on adapters that no manifest names any more."""

import shutil

import pytest

from harness import flip_a_byte
from tuneproof.cli.clean import remove_unused
from tuneproof.leaderboard.records import read_manifest


def supersede(project, run):
    """Edit a finished run and publish the manifest, but train nothing. Return its former stages and record."""
    former = {kind: project.stage(kind, run).folder for kind in ("train", "prove", "eval")}
    record = next(entry.record for entry in read_manifest(project.published).entries if entry.label.run == run)
    project.runs[run] = project.runs[run] | {"steps": 3}
    project.run(kinds=[])
    return former | {"record": project.published / "records" / record}


def test_clean_keeps_a_recorded_adapter_until_it_is_told_otherwise(trained, capsys):
    former, unrecorded = supersede(trained, "opd"), supersede(trained, "grpo")
    unrecorded["record"].unlink()
    remove_unused(trained.results, yes=True)
    output = capsys.readouterr().out
    assert all(path.exists() for path in former.values())
    assert not any(path.exists() for path in unrecorded.values())
    assert f"Kept {former['train']}: the record {former['record']} describes its adapter" in output
    assert "3 stages are kept" in output and "--superseded" in output
    remove_unused(trained.results, yes=True, superseded=True)
    assert [kind for kind, path in former.items() if path.exists()] == ["record"]
    assert trained.stage("train", "sft").state() == "done"


@pytest.mark.parametrize("has_evaluation", [True, False])
def test_clean_keeps_what_a_damaged_record_may_describe(trained, capsys, has_evaluation):
    former, unrecorded = supersede(trained, "opd"), supersede(trained, "grpo")
    unrecorded["record"].unlink()
    flip_a_byte(former["record"])
    if not has_evaluation:
        shutil.rmtree(former["eval"])
    remove_unused(trained.results, yes=True)
    assert former["train"].exists() and former["prove"].exists()
    assert unrecorded["train"].exists() != has_evaluation, "only the evaluation tells whose record it was"
    assert f"the record {former['record']} is damaged" in capsys.readouterr().out
