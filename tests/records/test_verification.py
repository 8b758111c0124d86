"""`tuneproof verify` and `clean` on tuneproof's own results, and thresholds."""

import json
import shutil

import pytest
from filelock import FileLock
from transformers import set_seed

from harness import GRPO, SFT, codes_of, flip_a_byte, invoke, snapshot, verify
from tuneproof.errors import InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.workers.rollouts import engine
from tuneproof.workers.runner import run_stage


def record_of(project, run):
    entries = json.loads((project.published / "manifest.json").read_text())["entries"]
    return project.published / "records" / next(entry["record"] for entry in entries if entry["label"]["run"] == run)


def ranked(project):
    invoke("leaderboard", "--results", project.results)
    return {row["run"] for row in json.loads((project.published / "leaderboard.json").read_text())["rows"]}


def test_a_record_keeps_the_teacher_gap_of_every_step(trained):
    record = json.loads(record_of(trained, "opd").read_text())
    gaps, claim = record["training"]["curves"]["teacher gap"], record["verdict"]["claims"][0]
    assert (len(gaps), None in gaps) == (4, False)
    assert gaps[0] == pytest.approx(claim["values"]["teacher_gap"], rel=1e-3)


def test_healthy_runs_show_each_claim_with_its_measure(trained):
    code, runs = verify(trained.results)
    assert (code, {run["run"]: run["verdict"] for run in runs}) == (0, dict.fromkeys(["sft", "grpo", "opd"], "proved"))
    claims = {claim["name"]: claim for run in runs if run["run"] == "grpo" for claim in run["claims"]}
    assert list(claims) == ["signal", "plan", "weights", "rollouts", "scored_model", "files", "record"]
    assert claims["plan"]["values"] == {"requested": 4, "logged": 4, "applied": 4}
    assert claims["scored_model"]["values"]["mismatch"] < 1e-4 < claims["scored_model"]["values"]["effect"]
    assert "14 of 14 modules moved" in invoke("verify", trained.results).stdout


@pytest.mark.parametrize("kind", ["data", "train", "prove", "eval"])
def test_any_stage_can_be_verified_in_place_or_as_a_copy(trained, tmp_path, kind):
    folder = trained.stage(kind, "train" if kind == "data" else "grpo").folder
    copy = shutil.copytree(folder, tmp_path / "elsewhere" / "copy")
    assert [(code, runs[0]["verdict"]) for code, runs in map(verify, (folder, copy))] == [(0, "proved")] * 2
    for place in (folder, copy):
        flip_a_byte(place / "recipe.json")
        code, runs = verify(place)
        assert (code, codes_of(runs)) == (3, {"files_altered"})


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_config.json"])
def test_one_changed_byte_of_an_adapter_fails_verify_and_leaves_the_run_out(trained, file):
    folder = trained.stage("train", "grpo").folder
    flip_a_byte(folder / "adapter" / file)
    for path in (trained.results, trained.published, folder, folder / "adapter"):
        code, runs = verify(path)
        assert (code, codes_of(runs)) == (3, {"files_altered"})
    assert ranked(trained) == {"base", "sft", "opd"}
    assert trained.codes("grpo") == {"files_altered"}, "running again must not launder it"


def test_nothing_is_built_on_a_changed_adapter(warm):
    flip_a_byte(warm.stage("train", "sft").folder / "adapter" / "adapter_model.safetensors")
    warm.runs["child"] = GRPO | {"steps": 2}
    with pytest.raises(InputError, match=r"adapter_model\.safetensors changed after the stage finished"):
        warm.run()


@pytest.mark.parametrize("run", ["grpo", "base"])
def test_an_edited_score_fails_verify_and_leaves_the_run_out(trained, run):
    path = record_of(trained, run)
    record = json.loads(path.read_text())
    key = next(iter(record["scores"]["items"]))
    record["scores"]["items"][key] = 1 - record["scores"]["items"][key]
    path.write_text(json.dumps(record))
    for place in (trained.results, path):
        code, runs = verify(place)
        assert (code, codes_of(runs)) == (3, {"record_altered"})
    assert invoke("leaderboard", "--results", trained.results, "--check").exit_code == 3
    assert ranked(trained) == {"base", "sft", "grpo", "opd"} - {run}
    path.unlink()
    assert trained.codes(run) == set()


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("train", "events.jsonl"),
        ("train", "evidence.json"),
        ("train", "reload-*"),
        ("prove", "verdict.json"),
        ("eval", "scores.json"),
    ],
)
def test_edited_evidence_fails_verify(trained, kind, file):
    (path,) = trained.stage(kind, "grpo").folder.glob(file)
    path.write_text(path.read_text() + " ")
    code, runs = verify(trained.results)
    assert code == 3
    assert "files_altered" in codes_of(runs)


def test_without_its_stages_a_record_stands_but_cannot_be_told(trained):
    before = snapshot(trained.published)
    shutil.rmtree(trained.results / "stages")
    code, runs = verify(trained.results)
    assert (code, {run["verdict"] for run in runs}) == (0, {"cannot tell"})
    assert ranked(trained) == {"base", "sft", "grpo", "opd"}
    assert snapshot(trained.published) == before
    assert "train sft" in trained.todo(), "only a local receipt makes a stage done"


@pytest.mark.parametrize(
    ("threshold", "run", "code"),
    [
        ({"min_informative_groups": 17}, "grpo", "too_little_signal"),
        ({"min_informative_fraction": 1.0}, "grpo", "too_little_signal"),
        ({"min_reward_spread": 1.5}, "grpo", "no_reward_variance"),
        ({"min_teacher_gap": 50}, "opd", "no_teacher_gap"),
        ({"min_supervised_tokens": 1000}, "sft", "too_little_signal"),
        ({"min_weight_change": 1000}, "sft", "too_little_change"),
        ({"min_probe_change": 1000}, "sft", "no_effect"),
    ],
)
def test_a_tighter_threshold_judges_again_without_training_or_loading(trained, monkeypatch, threshold, run, code):
    monkeypatch.delattr(engine, "open_engine")
    before = trained.run()
    trained.config["proof"] = threshold
    assert {stage.recipe.kind for stage in trained.plan().pending()} == {"prove"}
    assert trained.codes(run) == {code}
    assert codes_of(verify(trained.stage("train", run).folder)[1]) == {code}
    if run == "sft":
        assert {blocked.run for blocked in build_leaderboard(trained.published).board.blocked} == {"grpo", "opd"}
    del trained.config["proof"]
    assert trained.todo() == set()
    assert trained.run().rows == before.rows
    assert verify(trained.results)[0] == 0


def test_a_folder_with_nothing_to_verify_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="Name a results folder"):
        verify(tmp_path)


def test_clean_shows_unused_stages_first_and_spares_what_any_pipeline_uses(trained):
    old = {trained.stage(kind, "opd").folder for kind in ("train", "prove", "eval")}
    trained.config["name"] = "second"
    trained.runs.pop("opd")
    trained.runs["short"] = SFT | {"steps": 2}
    trained.run()
    assert "0 unused stages" in invoke("clean", "--results", trained.results).stdout, "the first pipeline uses them"
    shutil.rmtree(trained.published)

    listing = invoke("clean", "--results", trained.results).stdout
    assert all(folder.name in listing and folder.exists() for folder in old)
    assert "3 unused stages" in listing

    busy = min(old)
    with FileLock(trained.results / "stages" / ".locks" / busy.name[-16:]):
        invoke("clean", "--results", trained.results, "--yes")
    assert {folder for folder in old if folder.exists()} == {busy}
    assert trained.todo() == set()


def test_restoring_a_damaged_adapter_lifts_its_rejection(warm):
    warm.runs["short"] = SFT | {"steps": 2}
    warm.run(kinds=["train"])
    adapter = warm.stage("train", "short").folder / "adapter" / "adapter_model.safetensors"
    flip_a_byte(adapter)
    assert (warm.codes("short"), warm.todo()) == ({"files_altered"}, set())
    flip_a_byte(adapter)
    assert warm.codes("short") == set()


def test_damaged_evidence_is_not_published_again(trained):
    before = set((trained.published / "records").iterdir())
    (trained.stage("train", "grpo").folder / "events.jsonl").write_text("")
    trained.run()
    assert set((trained.published / "records").iterdir()) == before


def test_a_failing_device_is_no_verdict(warm, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")

    warm.runs["short"] = SFT | {"steps": 2}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="CUBLAS"):
        patch.setattr(engine, "take_probe", fail)
        warm.run()
    assert warm.codes("short") == set()


def test_a_reproduction_with_other_bytes_does_not_discredit_a_record(warm, monkeypatch):
    warm.run()
    shutil.rmtree(warm.results / "stages")
    monkeypatch.setattr("tuneproof.workers.training.adapters.set_seed", lambda seed: set_seed(99))
    assert warm.run(kinds=["data", "train"]).rejected == []
    code, runs = verify(warm.results)
    assert (code, [run["verdict"] for run in runs]) == (0, ["cannot tell"])
    warm.run()
    assert [run["verdict"] for run in verify(warm.results)[1]] == ["proved"]


def test_one_recipe_planned_under_two_names_at_once_trains_once(project):
    plans = []
    for name in ("first", "second"):
        project.config["runs"] = {name: SFT}
        plans.append(project.plan().pending())
    for stage in plans[0] + plans[1]:
        run_stage(stage, project.heard)
    assert project.heard.lines.count("step 8/8") == 1
    assert [stage.state() for stage in plans[1]] == ["done"] * 6


def test_a_raised_threshold_holds_without_its_prove_stage(warm):
    warm.config["proof"] = {"min_weight_change": 1000}
    warm.run()
    shutil.rmtree(warm.stage("prove", "sft").folder)
    code, runs = verify(warm.results)
    assert (code, codes_of(runs)) == (3, {"too_little_change"})


def test_an_adapter_that_was_deleted_cannot_be_told(warm):
    warm.run()
    shutil.rmtree(warm.stage("train", "sft").folder / "adapter")
    code, runs = verify(warm.results)
    assert (code, runs[0]["verdict"], ranked(warm)) == (0, "cannot tell", {"base", "sft"})


def test_an_altered_adapter_is_left_out_whatever_its_receipt_says(trained):
    folder = trained.stage("train", "opd").folder
    flip_a_byte(folder / "adapter" / "adapter_model.safetensors")
    (folder / "receipt.json").write_text("{")
    assert "opd" not in ranked(trained)


def test_a_finished_run_that_cannot_be_published_says_why(warm):
    (warm.stage("train", "sft").folder / "events.jsonl").unlink()
    result = warm.command()
    assert result.returncode == 3
    assert "events.jsonl changed after the stage finished" in result.stderr.splitlines()[-1]


def test_check_sees_tables_without_a_manifest_and_ignores_hidden_files(trained):
    (trained.published / "records" / "._litter.json").touch()
    assert invoke("leaderboard", "--results", trained.results, "--check").exit_code == 0
    (shutil.copytree(trained.published, trained.results / "other") / "manifest.json").unlink()
    assert invoke("leaderboard", "--results", trained.results, "--check").exit_code == 3
