"""`tuneproof verify`: derives verdicts again, and follows the hashes from each adapter to its record."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import InputError
from tuneproof.leaderboard.records import (
    MANIFEST,
    RECORDS,
    Record,
    RecordStore,
    pipeline_folders,
    read_manifest,
    read_record,
)
from tuneproof.leaderboard.standing import Standing, record_altered, standings
from tuneproof.proof.audit import audit, find_adapter
from tuneproof.proof.evidence import ADAPTER, EVENTS, EVIDENCE
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, Verdict, cannot_tell, judged, reason
from tuneproof.stages.receipts import PREFIX, RECEIPT, RECIPE, Label, altered, current_receipt, read_receipt
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.store import STAGES, Store
from tuneproof.stages.verification import files_claim, verify_by_proof, verify_training

REMEDY = "Name a results folder, a stage or an adapter."


class Finding(NamedTuple):
    path: Path
    label: Label | None
    verdict: Verdict


def verify(path: Path, parent: Path | None = None) -> list[Finding]:
    if not path.exists():
        raise InputError(f"{path}: there is no such folder. {REMEDY}")
    if path.is_file():
        if path.resolve().parent.name == RECORDS:
            return [_lone_record(path)]
        path = path.parent
    if parent is None and path.resolve().name == ADAPTER and (path.resolve().parent / EVIDENCE).exists():
        path = path.resolve().parent
    is_stage = (path / RECIPE).exists() or (path / RECEIPT).exists()
    own = next((folder for folder in (path, path / "proof") if (folder / EVIDENCE).exists()), None)
    pipelines = pipeline_folders(path.parent if path.name == STAGES else path)
    if parent and (is_stage or own or pipelines):
        raise InputError(f"--parent: {path} has evidence of where it started. Leave the option out.")
    if is_stage:
        return [_stage(path.resolve())]
    if own:
        return [Finding(own, None, verify_training(own, Thresholds()))]
    if pipelines:
        return [finding for folder in pipelines for finding in _pipeline(folder)]
    if adapter := find_adapter(path):
        return [Finding(adapter, None, audit(path, adapter, parent))]
    raise InputError(f"{path}: it has no {MANIFEST}, {EVIDENCE} or adapter. {REMEDY}")


def _pipeline(folder: Path) -> Iterator[Finding]:
    store, current = Store(folder.resolve().parent), set()
    for standing in standings(folder, read_manifest(folder)):
        current.add(standing.path)
        if standing.path or standing.faults or (standing.training and not standing.entry.blocked):
            yield Finding(
                standing.training or standing.path or folder, standing.entry.label, verify_entry(standing, store)
            )
    # Records of superseded recipes rank nowhere, but they are published all the same.
    yield from (
        _lone_record(path) for path in RecordStore(folder).paths if path not in current and not read_record(path)
    )


def verify_entry(standing: Standing, store: Store) -> Verdict:
    def finished(fingerprint: str | None) -> Path | None:
        folder = store.find(fingerprint)
        return folder if folder and current_receipt(folder, standing.training) else None

    entry, record = standing.entry, standing.record
    if standing.training and record and not finished(entry.prove):
        verdict = verify_training(standing.training, Thresholds.model_validate(record.recipes["prove"]["thresholds"]))
    elif standing.training:
        verdict = verify_by_proof(standing.training, finished(entry.prove))
    else:
        verdict = _as_recorded(record) if entry.train else Verdict(claims=[])
    if not record and not standing.faults:
        return verdict.plus(cannot_tell("record", "the run has no record yet"))
    evaluation = finished(entry.eval) if standing.training or not entry.train else None
    return verdict.plus(_record_claim(standing.faults or _against_evaluation(record, evaluation)))


def _against_evaluation(record: Record | None, evaluation: Path | None) -> list[Reason]:
    if not (record and record.scores and evaluation):
        return []
    if changed := altered(evaluation):
        return files_claim([f"{evaluation.name}/{name}" for name in changed]).reasons
    receipt = read_receipt(evaluation)
    # A record with another cost is from another machine's evaluation, whose rounding may have differed.
    if receipt and receipt.cost == record.cost["eval"] and Scores.read(evaluation / SCORES) != record.scores:
        return [reason("record_altered", "the record's scores are not those of the evaluation")]
    return []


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
    """By the thresholds and the record of a pipeline that uses the stage, where there is one."""
    if not (folder / RECEIPT).exists():
        raise InputError(f"{folder}: this stage has not finished. Run its pipeline again.")
    results = folder.parent.parent
    store, receipt = Store(results), read_receipt(folder)
    for pipeline in pipeline_folders(results) if store.find(folder.name[-PREFIX:]) == folder else []:
        for standing in standings(pipeline, read_manifest(pipeline)):
            entry = standing.entry
            if receipt and receipt.fingerprint in (entry.train, entry.prove, entry.eval):
                return Finding(folder, entry.label, verify_entry(standing, store))
    if (folder / EVENTS).exists():
        return Finding(folder, None, verify_by_proof(folder, None))
    if not (changed := altered(folder)):
        recipe = json.loads((folder / RECIPE).read_bytes())
        if training := store.find(recipe.get("train")):
            return Finding(folder, None, verify_by_proof(training, folder if recipe["kind"] == "prove" else None))
    return Finding(folder, None, Verdict(claims=[files_claim(changed)]))
