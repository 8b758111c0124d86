"""`clean`, `verify` and `export` on adapters that no manifest names any more."""

import shutil

import pytest

from harness import SFT, codes_of, flip_a_byte, invoke, verify
from tuneproof.cli.clean import remove_unused
from tuneproof.errors import InputError
from tuneproof.records.files import read_manifest
from tuneproof.workflow.named_stages import note_borrower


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


def export(project, run, *flags):
    return invoke("export", run, project.folder / "out", "--results", project.results, *flags)


@pytest.mark.extended
def test_a_superseded_adapter_is_exported_with_its_own_score_and_split(warm):
    score = next(row.score for row in warm.run().rows if row.run == "sft")
    former = supersede(warm, "sft")
    (warm.folder / "validation.csv").write_text("\n".join((warm.folder / "train.csv").read_text().splitlines()[:11]))
    warm.task["validation"], warm.config["evaluate_on"] = "validation.csv", "validation"
    assert {row.run for row in warm.run().rows} == {"base", "sft"}
    remove_unused(warm.results, yes=True)

    for path in (former["train"], former["train"] / "adapter", former["prove"], former["eval"]):
        code, (run,) = verify(path)
        assert (code, run["verdict"], run["task"], run["run"], run["seed"]) == (0, "proved", "colours", "sft", 0)
        assert run["claims"][-1]["name"] == "record"
    assert export(warm, former["train"] / "adapter").exit_code == 0
    card = (warm.folder / "out" / "README.md").read_text()
    assert f"| This seed | {score:.1%} |" in card and "On 18 items of the test split" in card
    assert "Lift" not in card and "Mean of" not in card
    assert (warm.folder / "out" / "tuneproof-record.json").read_bytes() == former["record"].read_bytes()


@pytest.mark.extended
def test_without_its_record_a_proved_adapter_is_exported_with_no_score(warm):
    former = supersede(warm, "sft")
    former["record"].unlink()
    code, (run,) = verify(former["train"])
    assert (code, run["verdict"], run["run"]) == (0, "proved", "sft")
    assert export(warm, former["train"]).exit_code == 0
    card = (warm.folder / "out" / "README.md").read_text()
    assert "has no score" in card and "This seed" not in card and "14 of 14 modules moved" in card
    assert '"max_new_tokens": 3' in (warm.folder / "out" / "generation_config.json").read_text()
    shutil.rmtree(warm.folder / "out")
    shutil.rmtree(former["prove"])
    with pytest.raises(InputError, match="its proof or its score is not on this machine"):
        export(warm, former["train"])


@pytest.mark.parametrize("gone", [None, "record", "prove"])
def test_a_superseded_rejection_stands_by_its_own_thresholds(warm, gone):
    warm.config["proof"], warm.runs["sft"] = {"min_weight_change": 1000}, SFT | {"steps": 2}
    warm.run()
    former = supersede(warm, "sft")
    del warm.config["proof"]
    warm.run(kinds=[])
    if gone:
        former[gone].rename(warm.folder / "aside")
    code, runs = verify(former["train"])
    assert (code, codes_of(runs)) == (3, {"too_little_change"})
    result = export(warm, former["train"])
    assert (result.exit_code, "too_little_change" in result.stderr) == (3, True)


def test_an_adapter_that_a_looser_threshold_proved_stays_proved(warm):
    warm.config["proof"] = {"min_weight_change": 1000}
    warm.run()
    del warm.config["proof"]
    warm.run()
    code, (run,) = verify(supersede(warm, "sft")["train"])
    assert (code, run["verdict"]) == (0, "proved")


@pytest.mark.parametrize(
    ("kind", "file", "why"),
    [
        ("train", "adapter/adapter_model.safetensors", "files_altered"),
        ("train", "receipt.json", "files_altered"),
        ("train", "reload-*.json", "files_altered"),
        ("prove", "verdict.json", "files_altered"),
        ("eval", "scores.json", "files_altered"),
        ("record", None, "record_altered"),
    ],
)
def test_an_altered_superseded_run_is_refused(warm, kind, file, why):
    former = supersede(warm, "sft")
    flip_a_byte(next(former[kind].glob(file)) if file else former[kind])
    code, runs = verify(former["train"])
    assert (code, codes_of(runs)) == (3, {why})
    result = export(warm, former["train"])
    assert (result.exit_code, why in result.stderr, (warm.folder / "out").exists()) == (3, True, False)


def test_an_adapter_that_awaits_a_new_evaluation_keeps_its_earlier_record(warm):
    warm.task["max_new_tokens"] = 4
    assert [run.run for run in warm.run(kinds=[]).unfinished] == ["base", "sft"]
    code, (run,) = verify(warm.stage("train", "sft").folder)
    assert (code, run["verdict"]) == (0, "proved")


def test_export_by_name_points_to_earlier_adapters(warm):
    former = supersede(warm, "sft")
    with pytest.raises(InputError, match=f"not on this machine.*by its folder: {former['train']}$"):
        export(warm, "sft")
    with pytest.raises(InputError, match=r"no current run matches 'opd'.*by its folder: \S+train-colours-opd-s0-\w+$"):
        export(warm, "opd")
    with pytest.raises(InputError, match="Name a finished train stage"):
        export(warm, former["eval"])


@pytest.mark.parametrize("how", ["as it is", "by a link", "in a file that never ran", "half edited", "from afar"])
def test_clean_keeps_a_stage_that_a_pipeline_names_as_an_input(trained, tmp_path, how):
    named, unnamed = supersede(trained, "opd")["train"], supersede(trained, "grpo")["train"]
    (trained.folder / "best").symlink_to(named / "adapter")
    path = "best" if how == "by a link" else named / "adapter"
    file = {"in a file that never ran": trained.folder / "next.toml", "from afar": tmp_path / "far" / "pipeline.toml"}
    file = file.get(how, trained.file)
    file.parent.mkdir(exist_ok=True)
    with file.open("a") as lines:
        lines.write(f'[runs.old]\nmethod = "import"\nadapter = "{path}"\n' + "[runs." * (how == "half edited"))
    if how == "from afar":
        note_borrower(file)
    output = invoke("clean", "--results", trained.results, "--yes", "--superseded").stdout
    assert (named / "adapter").exists() and not unnamed.exists()
    assert f"{file} names it" in output
