"""Every process that loads a proved adapter must reproduce its probe. Here each in turn loses the adapter silently."""

import numpy as np
import pytest
from peft import LoraModel, PeftModel

from harness import GRPO, OPD, SFT
from tuneproof.proof.loading import loaded_model_is_the_trained_one
from tuneproof.records.runs import current_runs
from tuneproof.stages.handover import Usage
from tuneproof.workers.commands import export
from tuneproof.workers.models.loading import load_adapter
from tuneproof.workers.models.reproduction import NotReproduced
from tuneproof.workers.rollouts import engine
from tuneproof.workers.runner import run_stage


def lose_it_in_the_merge(monkeypatch):
    monkeypatch.setattr(LoraModel, "merge_and_unload", LoraModel.unload)
    engine.close_engine()


def lose_it_in_loading(monkeypatch):
    load = PeftModel.load_adapter

    def load_and_forget(model, *args, **kwargs):
        result = load(model, *args, **kwargs)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.zero_()
        return result

    monkeypatch.setattr(PeftModel, "load_adapter", load_and_forget)
    engine.close_engine()


def reproductions(project, run):
    record = [found.record for found in current_runs(project.published) if found.entry.label.run == run][-1]
    return {(kind, role): claim.status for kind, roles in record.reproductions.items() for role, claim in roles.items()}


def test_a_new_evaluation_of_an_old_adapter_gets_no_score_until_it_reproduces_the_probe(warm, monkeypatch):
    warm.task["grader"] = warm.function("return completion.strip() == answer", "grader")
    lose_it_in_the_merge(monkeypatch)
    with pytest.raises(NotReproduced, match="probe_mismatch"):
        warm.run()
    assert warm.todo() == {"eval sft"}
    assert "sft" not in {row.run for row in warm.run(kinds=()).rows}
    monkeypatch.undo()
    engine.close_engine()
    assert next(row for row in warm.run().rows if row.run == "sft").score > 0
    assert reproductions(warm, "sft") == {("eval", "subject"): "holds"}


@pytest.mark.parametrize(
    ("run", "lose_it", "kind"),
    [
        (GRPO | {"gate": True}, lose_it_in_the_merge, "gate"),
        (SFT | {"teacher": "sft"}, lose_it_in_the_merge, "teach"),
        (OPD, lose_it_in_loading, "train"),
        (GRPO, lose_it_in_loading, "train"),
    ],
    ids=["gate", "demonstrations", "teacher", "parent"],
)
def test_a_run_that_builds_on_an_adapter_stops(warm, monkeypatch, run, lose_it, kind):
    warm.runs["next"] = run | {"steps": 1}
    lose_it(monkeypatch)
    with pytest.raises(NotReproduced, match=r"train-colours-sft.*probe_mismatch"):
        warm.run(kinds=[kind])
    assert f"{kind} next" in warm.todo()


def test_a_sweeps_winner_is_probed_again_for_its_test_score(project, monkeypatch):
    project.task["validation_size"] = 6
    project.runs["swept"] = SFT | {"steps": [1, 2]}

    def lose_it_after_the_choice(stage, progress):
        run_stage(stage, progress)
        if stage.recipe.kind == "choose":
            lose_it_in_the_merge(monkeypatch)

    monkeypatch.setattr("harness.run_stage", lose_it_after_the_choice)
    with pytest.raises(NotReproduced, match="probe_mismatch"):
        project.run()
    assert project.todo() == {"eval swept"}


@pytest.mark.parametrize("merge", [True, False])
def test_an_export_is_held_to_the_trainers_probe(trained, model, tmp_path, monkeypatch, merge):
    # The other run's adapter loads well, and agrees with its own export.
    other = trained.stage("train", "opd").folder / "adapter"
    monkeypatch.setattr(export, "load_adapter", lambda base, folder: load_adapter(base, other))
    claim = export.export(trained.stage("train", "sft").folder, model, tmp_path / "out", 3, merge, Usage())
    assert [reason.code for reason in claim.reasons] == ["probe_mismatch"]


def test_the_record_shows_each_adapter_that_was_loaded(trained):
    scored = {("eval", "subject"): "holds"}
    assert reproductions(trained, "grpo") == scored | {("train", "parent"): "holds"}
    assert reproductions(trained, "opd") == scored | {("train", "teacher"): "holds"}
    assert reproductions(trained, "base") == {}


@pytest.mark.parametrize(
    ("effect", "loaded", "status"), [(0.5, 1, "holds"), (0.1, 0, "fails"), (0.5, 0, "fails"), (0.002, 1, "cannot tell")]
)
def test_in_half_precision_rounding_is_no_mismatch(trained, effect, loaded, status):
    random, evidence = np.random.default_rng(0), trained.evidence("sft")
    start, change, rounding = -random.exponential(2, 500), random.normal(0, effect, 500), random.normal(0, 0.05, 500)
    probe = evidence.probe.model_copy(update={"start": list(start), "trained": list(start + change)})
    request = evidence.request.model_copy(update={"precision": "bf16"})
    evidence = evidence.model_copy(update={"probe": probe, "request": request})
    assert loaded_model_is_the_trained_one(evidence, start + loaded * change + rounding).status == status
