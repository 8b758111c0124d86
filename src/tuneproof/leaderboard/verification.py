"""`tuneproof verify`: derives verdicts again, and follows the hashes from each adapter to its record."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import InputError
from tuneproof.leaderboard.records import MANIFEST, RECORDS, Shelf, pipeline_folders, read_manifest, read_record
from tuneproof.leaderboard.standing import Standing, standings
from tuneproof.proof.audit import audit, find_adapter
from tuneproof.proof.evidence import ADAPTER, EVENTS, EVIDENCE, reload_path
from tuneproof.proof.integrity import altered
from tuneproof.proof.reasons import reason
from tuneproof.proof.scores import SCORES, Scores
from tuneproof.proof.verdict import Claim, Verdict, cannot_tell, judged
from tuneproof.proof.verification import files_claim, verify_training
from tuneproof.recipe.settings import Thresholds
from tuneproof.recipe.stage import PREFIX, RECEIPT, RECIPE, Label, read_receipt
from tuneproof.recipe.store import STAGES, Store


class Finding(NamedTuple):
    path: Path
    label: Label | None
    verdict: Verdict


def verify(path: Path, parent: Path | None = None) -> list[Finding]:
    if not path.exists():
        raise InputError(f"{path}: there is no such folder. Name a results folder, a stage or an adapter.")
    if path.is_file():
        if path.parent.name == RECORDS:
            return [_lone_record(path)]
        path = path.parent
    if path.name == ADAPTER and (path.parent / EVIDENCE).exists() and parent is None:
        path = path.parent
    own = next((folder for folder in (path, path / "proof") if (folder / EVIDENCE).exists()), None)
    pipelines = pipeline_folders(path.parent if path.name == STAGES else path)
    is_stage = (path / RECIPE).exists() or (path / RECEIPT).exists()
    if parent and (own or pipelines or is_stage):
        raise InputError(f"--parent: {path} has evidence of where it started. Leave the option out.")
    if is_stage:
        return [_stage(path.resolve())]
    if own:
        return [Finding(own, None, verify_training(own, Thresholds()))]
    if pipelines:
        return [finding for folder in pipelines for finding in _pipeline(folder)]
    if adapter := find_adapter(path):
        return [Finding(adapter, None, audit(path, adapter, parent))]
    raise InputError(
        f"{path}: it has no {MANIFEST}, {EVIDENCE} or adapter. Name a results folder, a stage or an adapter."
    )


def _pipeline(folder: Path) -> Iterator[Finding]:
    store, current = Store(folder.resolve().parent), set()
    for standing in standings(folder, read_manifest(folder)):
        current.add(standing.path)
        if standing.path or standing.faults or (standing.training and not standing.entry.blocked):
            yield Finding(standing.training or standing.path or folder, standing.entry.label, _entry(standing, store))
    # Records of superseded recipes rank nowhere, but they are published all the same.
    yield from (_lone_record(path) for path in Shelf(folder).paths if path not in current and not read_record(path))


def _entry(standing: Standing, store: Store) -> Verdict:
    entry, record = standing.entry, standing.record
    stages = [
        folder for one in (entry.prove, entry.eval) if (folder := store.find(one)) and (folder / RECEIPT).exists()
    ]
    changed = [f"{folder.name}/{name}" for folder in stages for name in altered(folder)]
    if standing.training:
        recipe = record.recipes["prove"] if record else _recipe(store.find(entry.prove))
        verdict = _training(standing.training, recipe)
    elif entry.train is None:
        verdict = Verdict(claims=[])
    else:
        recorded = record.verdict.claims if record and record.verdict else []
        absent = cannot_tell("files", "the adapter and its evidence are not here, so the claims are as recorded")
        verdict = Verdict(claims=[*(claim for claim in recorded if claim.name != "files"), absent])
    if changed:
        return verdict.plus(files_claim(changed).model_copy(update={"name": "record"}))
    return verdict.plus(_record_claim(standing, store.find(entry.eval) if store.find(entry.eval) in stages else None))


def _record_claim(standing: Standing, evaluation: Path | None) -> Claim:
    if standing.faults:
        return judged("record", standing.faults[0].message, standing.faults)
    if standing.record is None:
        return cannot_tell("record", "the run has no record yet")
    if evaluation and standing.record.items and (evaluation / SCORES).exists():
        scores = Scores.read(evaluation / SCORES)
        if scores.adapter and scores.adapter == standing.record.adapter and scores.items != standing.record.items:
            message = "its scores are not those of the evaluation"
            return judged("record", message, [reason("record_altered", message)])
    return judged("record", "it matches its digest", [])


def _lone_record(path: Path) -> Finding:
    if record := read_record(path):
        claims = record.verdict.claims if record.verdict else []
        return Finding(path, None, Verdict(claims=[*claims, judged("record", "it matches its digest", [])]))
    message = f"the record {path.name} does not match its digest"
    return Finding(path, None, Verdict(claims=[judged("record", message, [reason("record_altered", message)])]))


def _stage(folder: Path) -> Finding:
    """By the thresholds and the record of a pipeline that uses the stage, where there is one."""
    if not (folder / RECEIPT).exists():
        raise InputError(f"{folder}: this stage has not finished. Run its pipeline again.")
    store, receipt, recipe = Store(folder.parents[1]), read_receipt(folder), _recipe(folder)
    for pipeline in pipeline_folders(folder.parents[1]) if store.find(folder.name[-PREFIX:]) == folder else []:
        for standing in standings(pipeline, read_manifest(pipeline)):
            entry = standing.entry
            if receipt and receipt.fingerprint in (entry.train, entry.prove, entry.eval):
                return Finding(folder, entry.label, _entry(standing, store))
    if (folder / EVENTS).exists() or recipe.get("kind") == "train":
        return Finding(folder, None, _training(folder, {}))
    if not (changed := altered(folder)) and (training := store.find(recipe.get("train"))):
        return Finding(folder, None, _training(training, recipe))
    return Finding(folder, None, Verdict(claims=[files_claim(changed)]))


def _training(folder: Path, prove_recipe: dict) -> Verdict:
    reload = reload_path(folder, prove_recipe["engine"]) if "engine" in prove_recipe else None
    return verify_training(folder, Thresholds.model_validate(prove_recipe.get("thresholds", {})), reload)


def _recipe(folder: Path | None) -> dict:
    """Empty unless the stage is intact."""
    return json.loads((folder / RECIPE).read_bytes()) if folder and not altered(folder) else {}
