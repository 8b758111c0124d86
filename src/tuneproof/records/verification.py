"""Derives verdicts again and follows the hashes from each adapter to its record, for verify and export."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import InputError
from tuneproof.proof.audit import audit, find_adapter
from tuneproof.proof.evidence import ADAPTER, EVENTS, EVIDENCE, reload_path
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, Verdict, cannot_tell, judged, reason
from tuneproof.records.concealing import as_published, concealed
from tuneproof.records.files import (
    MANIFEST,
    RECORDS,
    Record,
    RecordStore,
    pipeline_folders,
    read_record,
    stored_recipe,
)
from tuneproof.records.runs import RunResult, current_runs, record_altered, run_of_stage
from tuneproof.stages.receipts import RECEIPT, RECIPE, Label, altered, current_receipt, read_receipt
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.store import STAGES, Store
from tuneproof.stages.verification import files_claim, verify_by_proof, verify_training

REMEDY = "Name a results folder, a stage or an adapter."


class Finding(NamedTuple):
    path: Path
    label: Label | None
    verdict: Verdict


def verify(path: Path, parent: Path | None = None) -> list[Finding]:
    """Return a verdict for each run at `path`: a results folder, a record, a stage, or an adapter made elsewhere."""
    if not path.exists():
        raise InputError(f"{path}: there is no such folder. {REMEDY}")
    if path.is_file():
        if path.resolve().parent.name == RECORDS:
            return [_lone_record(path)]
        path = path.parent
    if parent is None and path.resolve().name == ADAPTER and (path.resolve().parent / EVIDENCE).exists():
        path = path.resolve().parent
    is_stage = (path / RECIPE).exists() or (path / RECEIPT).exists()
    with_evidence = next((folder for folder in (path, path / "proof") if (folder / EVIDENCE).exists()), None)
    pipelines = pipeline_folders(path.parent if path.name == STAGES else path)
    if parent and (is_stage or with_evidence or pipelines):
        raise InputError(f"--parent: {path} has evidence of where it started. Leave the option out.")
    if is_stage:
        return [_stage(path.resolve())]
    if with_evidence:
        return [Finding(with_evidence, None, verify_training(with_evidence, Thresholds()))]
    if pipelines:
        return [finding for folder in pipelines for finding in _pipeline(folder)]
    if adapter := find_adapter(path):
        return [Finding(adapter, None, audit(path, adapter, parent))]
    raise InputError(f"{path}: it has no {MANIFEST}, {EVIDENCE} or adapter. {REMEDY}")


def _pipeline(folder: Path) -> Iterator[Finding]:
    store = Store(folder.resolve().parent)
    current = set()
    for run in current_runs(folder):
        current.add(run.record_path)
        if run.record_path or run.faults or (run.training and not run.entry.blocked):
            yield Finding(run.training or run.record_path or folder, run.entry.label, verify_run(run, store))
    # Records of superseded recipes rank nowhere, but they are published all the same.
    for path in RecordStore(folder).paths:
        if path not in current and not read_record(path):
            yield _lone_record(path)


def verify_run(run: RunResult, store: Store) -> Verdict:
    """Judge a run again with the thresholds and the probe that it was proved with, and check its record."""

    def finished(fingerprint: str | None) -> Path | None:
        folder = store.find(fingerprint)
        return folder if folder and current_receipt(folder, run.training) else None

    entry, record = run.entry, run.record
    if run.training and record and not finished(entry.prove):
        recipe = record.recipes["prove"]
        probe = reload_path(run.training, recipe["engine"])
        thresholds = Thresholds.model_validate(recipe["thresholds"])
        verdict = verify_training(run.training, thresholds, probe if probe.exists() else None)
    elif run.training:
        verdict = verify_by_proof(run.training, finished(entry.prove))
    else:
        verdict = _as_recorded(record) if entry.train or entry.method == "import" else Verdict(claims=[])
    if not record and not run.faults:
        return verdict.plus(cannot_tell("record", "the run has no record yet")) if run.is_current else verdict
    evaluation = finished(entry.eval) if run.training or not entry.train else None
    return verdict.plus(_record_claim(run.faults or _against_evaluation(record, evaluation, store)))


def _against_evaluation(record: Record | None, evaluation: Path | None, store: Store) -> list[Reason]:
    if not (record and record.scores and evaluation):
        return []
    if changed := altered(evaluation):
        return files_claim([f"{evaluation.name}/{name}" for name in changed]).reasons
    receipt = read_receipt(evaluation)
    # A record with another cost is from another machine's evaluation, whose rounding may have differed.
    if not receipt or receipt.cost != record.cost["eval"]:
        return []
    measured, recorded = as_published(Scores.read(evaluation / SCORES), record, store), concealed(record).scores
    assert recorded
    if "examples" not in record.recipes["eval_data"] and not store.find(record.fingerprint("eval_data")):
        # Version 0.1 kept the key to the ids in the data stage alone.
        is_same = sorted(measured.items.values()) == sorted(recorded.items.values())
    else:
        is_same = measured == recorded
    return [] if is_same else [reason("record_altered", "the record's scores are not those of the evaluation")]


def _as_recorded(record: Record | None) -> Verdict:
    recorded = record.verdict.claims if record and record.verdict else []
    absent = cannot_tell("files", "the adapter and its evidence are not here, so the claims are as recorded")
    return Verdict(claims=[*(claim for claim in recorded if claim.name != "files" or claim.reasons), absent])


def _record_claim(faults: list[Reason]) -> Claim:
    return judged("record", faults[0].message if faults else "it matches its digest", faults)


def _lone_record(path: Path) -> Finding:
    record = read_record(path)
    verdict = _as_recorded(record) if record and record.verdict else Verdict(claims=[])
    return Finding(path, None, verdict.plus(_record_claim([] if record else [record_altered(path)])))


def _stage(folder: Path) -> Finding:
    """Verify a stage as part of its run, or by its own files if it is a copy or belongs to no run."""
    if not (folder / RECEIPT).exists():
        raise InputError(f"{folder}: this stage has not finished. Run its pipeline again.")
    store = Store(folder.parent.parent)
    if read_receipt(folder) and (run := run_of_stage(folder)):
        return Finding(folder, run.entry.label, verify_run(run, store))
    if (folder / EVENTS).exists():
        return Finding(folder, None, verify_by_proof(folder, None))
    changed, recipe = altered(folder), stored_recipe(folder)
    if not changed and (training := store.find(recipe.get("train"))):
        return Finding(folder, None, verify_by_proof(training, folder if recipe["kind"] == "prove" else None))
    return Finding(folder, None, Verdict(claims=[files_claim(changed)]))
