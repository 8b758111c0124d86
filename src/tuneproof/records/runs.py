"""Finds what became of each run, going by its record and by its adapter where that is present.

The leaderboard asks for a manifest's runs. `verify` and `export` also ask for the run that a stage belongs to, which
may be superseded: no manifest names it any more, so its entry is made up again from its record or its proof.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tuneproof.proof.evidence import ADAPTER
from tuneproof.proof.verdict import Reason, reason
from tuneproof.proof.weights import adapter_digest
from tuneproof.records.files import (
    ManifestEntry,
    Record,
    RecordFile,
    RecordStore,
    pipeline_folders,
    read_manifest,
    records_with_trainings,
    stored_recipe,
)
from tuneproof.stages.receipts import PREFIX, RECEIPT, Label, current_receipt, read_receipt
from tuneproof.stages.scores import Scores
from tuneproof.stages.store import Store
from tuneproof.storage import altered_files


class RunResult(NamedTuple):
    """What is known of one run and seed."""

    entry: ManifestEntry
    record_path: Path | None
    record: Record | None
    faults: list[Reason]
    """What is wrong with the record, or between it and the adapter."""
    training: Path | None
    """The train stage's folder, if the run's adapter is on this machine."""
    is_current: bool
    """A manifest names the run."""

    @property
    def reasons(self) -> list[Reason]:
        return self.faults or (self.record.verdict.reasons if self.record and self.record.verdict else [])

    @property
    def scores(self) -> Scores | None:
        return self.record.scores if self.record and not self.reasons else None


def current_runs(pipeline: Path, stage: Path | None = None) -> Iterator[RunResult]:
    """Yield the runs in a pipeline's manifest, or only those that `stage` belongs to."""
    records, store = RecordStore(pipeline), Store(pipeline.resolve().parent)
    for entry in read_manifest(pipeline).entries:
        if stage is None or _has_stage(entry, stage):
            yield _current(entry, records, store)


def current_run(pipeline: Path, entry: ManifestEntry) -> RunResult:
    """Return the run of one entry in a pipeline's manifest."""
    return _current(entry, RecordStore(pipeline), Store(pipeline.resolve().parent))


def _current(entry: ManifestEntry, records: RecordStore, store: Store) -> RunResult:
    file = None if entry.blocked or entry.skipped else records.find(entry.prove, entry.eval, entry.record)
    return _result(entry, file, store, is_current=True)


def run_of_stage(stage: Path) -> RunResult | None:
    """Return the run that a train, prove or eval stage in a results folder belongs to, current or superseded."""
    results = stage.parent.parent
    store = Store(results)
    if store.find(stage.name[-PREFIX:]) != stage:
        return None
    current = [run for pipeline in pipeline_folders(results) for run in current_runs(pipeline, stage)]
    # What a manifest says holds, once its run has a score or cannot have one.
    for run in current:
        if (
            run.reasons
            or run.entry.blocked
            or run.entry.skipped
            or (run.scores and run.entry.role not in ("candidate", "transfer"))
        ):
            return run
    training = stage if stage.name.startswith("train-") else store.find(stored_recipe(stage).get("train"))
    earlier = [_result(entry, file, store, is_current=False) for entry, file in _earlier_entries(training, store)]
    runs = current + [run for run in earlier if run.training and _has_stage(run.entry, stage)]
    return max(runs, key=lambda run: _precedence(run, store), default=None)


def _precedence(run: RunResult, store: Store) -> tuple[bool, ...]:
    """Order the accounts of one adapter. Damage comes first, lest it be hidden; then the most complete success."""
    proof = store.find(run.entry.prove)
    receipt = proof and current_receipt(proof, run.training)
    return (
        bool(run.faults),
        bool(run.scores and run.record and run.record.label.split == "test" and not run.record.label.trained_on),
        run.is_current and bool(run.scores),
        bool(run.scores),
        bool(receipt and not receipt.rejected),
        run.is_current,
    )


def _earlier_entries(training: Path | None, store: Store) -> Iterator[tuple[ManifestEntry, RecordFile | None]]:
    """Yield an entry for each record of a training, newest first, then for each proof, and last for itself alone."""
    name = training and re.fullmatch(r"train-([^-]+)-([^-]+)-s(-?\d+)-(\w+)", training.name)
    if not name:
        return
    # A folder's name is the only label that is left without a record. The method is in the recipe.
    label = Label(task=name[1], run=name[2], seed=int(name[3]))
    bare = ManifestEntry(
        label=label,
        method="",
        role="ranked",
        parent=None,
        train=name[4],
        prove=None,
        eval="",
        record=None,
        blocked=False,
    )
    files = [file for file, described in records_with_trainings(store.root.parent) if described == training]
    for file in sorted(files, key=lambda file: -file.path.stat().st_mtime):
        entry = bare
        if record := file.record:
            entry = bare.replace(
                label=record.label, prove=record.fingerprint("prove"), eval=record.fingerprint("eval") or ""
            )
        yield entry, file
    for stage in store:
        if stage.name.startswith("prove-") and store.find(stored_recipe(stage).get("train")) == training:
            yield bare.replace(prove=stage.name[-PREFIX:]), None
    yield bare, None


def _has_stage(entry: ManifestEntry, stage: Path) -> bool:
    return any(stage.name.endswith(name[:PREFIX]) for name in (entry.train, entry.prove, entry.eval) if name)


def _result(entry: ManifestEntry, file: RecordFile | None, store: Store, is_current: bool) -> RunResult:
    path, record = file or (None, None)
    faults = []
    if path and not record:
        faults = [record_altered(path)]
    elif entry.record and not path:
        faults = [reason("record_altered", f"the record {entry.record} is gone")]
    training = store.find(entry.train)
    if not (training and (training / RECEIPT).exists() and (training / ADAPTER).exists()):
        training = None
    elif record and record.scores and adapter_digest(training / ADAPTER) != record.scores.adapter:
        if _adapter_matches_receipt(training):
            training = None  # It is a reproduction, with other rounding. The adapter that was scored is elsewhere.
        else:
            faults = [reason("files_altered", "the adapter is not the one that was scored")]
    return RunResult(entry, path, record, faults, training, is_current)


def _adapter_matches_receipt(training: Path) -> bool:
    if (receipt := read_receipt(training)) is None:
        return False
    return not altered_files(training, {name: sha for name, sha in receipt.files.items() if name.startswith(ADAPTER)})


def record_altered(path: Path) -> Reason:
    return reason("record_altered", f"the record {path.name} does not match its digest")
