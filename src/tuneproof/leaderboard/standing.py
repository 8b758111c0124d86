"""What became of each entry of a manifest, going by its record and by its adapter where that is present."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tuneproof.leaderboard.records import Found, Manifest, ManifestEntry, Record, RecordStore
from tuneproof.proof.evidence import ADAPTER
from tuneproof.proof.verdict import Reason, reason
from tuneproof.proof.weights import adapter_digest
from tuneproof.stages.receipts import RECEIPT, read_receipt
from tuneproof.stages.scores import Scores
from tuneproof.stages.store import Store
from tuneproof.storage import altered_files


class Standing(NamedTuple):
    entry: ManifestEntry
    path: Path | None
    record: Record | None
    faults: list[Reason]
    """What is wrong with the record, or between it and the adapter."""
    training: Path | None
    """The train stage's folder, if it is on this machine."""

    @property
    def reasons(self) -> list[Reason]:
        return self.faults or (self.record.verdict.reasons if self.record and self.record.verdict else [])

    @property
    def scores(self) -> Scores | None:
        return self.record.scores if self.record and not self.reasons else None


def standings(folder: Path, manifest: Manifest) -> Iterator[Standing]:
    shelf, store = RecordStore(folder), Store(folder.resolve().parent)
    for entry in manifest.entries:
        found = None if entry.blocked or entry.skipped else shelf.find(entry.prove, entry.eval, entry.record)
        record, faults, training = found and found.record, _record_faults(entry, found), store.find(entry.train)
        if not (training and (training / RECEIPT).exists() and (training / ADAPTER).exists()):
            training = None
        elif record and record.scores and adapter_digest(training / ADAPTER) != record.scores.adapter:
            if _has_its_own_adapter(training):
                training = None  # A reproduction, with other rounding. The adapter that was scored is elsewhere.
            else:
                faults = [reason("files_altered", "the adapter is not the one that was scored")]
        yield Standing(entry, found and found.path, record, faults, training)


def _has_its_own_adapter(training: Path) -> bool:
    if (receipt := read_receipt(training)) is None:
        return False
    return not altered_files(training, {name: one for name, one in receipt.files.items() if name.startswith(ADAPTER)})


def record_altered(path: Path) -> Reason:
    return reason("record_altered", f"the record {path.name} does not match its digest")


def _record_faults(entry: ManifestEntry, found: Found | None) -> list[Reason]:
    if found is None:
        return [reason("record_altered", f"the record {entry.record} is gone")] if entry.record else []
    return [] if found.record else [record_altered(found.path)]
