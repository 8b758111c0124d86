"""What became of each entry of a manifest, going by its record and by its adapter where that is present."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tuneproof.leaderboard.records import Entry, Found, Manifest, Record, Shelf
from tuneproof.proof.evidence import ADAPTER
from tuneproof.proof.reasons import Reason, reason
from tuneproof.proof.scores import Scores
from tuneproof.proof.weights import adapter_digest
from tuneproof.recipe.stage import read_receipt
from tuneproof.recipe.store import Store
from tuneproof.storage import altered_files


class Standing(NamedTuple):
    entry: Entry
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
    shelf, store = Shelf(folder), Store(folder.resolve().parent)
    for entry in manifest.entries:
        found = None if entry.blocked else shelf.find(entry)
        training, faults = store.find(entry.train), _record_faults(entry, found)
        receipt = read_receipt(training) if training else None
        scores = found.record.scores if found and found.record else None
        if (
            training
            and receipt
            and scores
            and (training / ADAPTER).exists()
            and adapter_digest(training / ADAPTER) != scores.adapter
        ):
            if altered_files(training, {name: one for name, one in receipt.files.items() if name.startswith(ADAPTER)}):
                faults = [reason("files_altered", "the adapter is not the one that was scored")]
            else:
                receipt = None  # An intact reproduction, with other rounding. The record's own adapter is elsewhere.
        yield Standing(entry, found and found.path, found and found.record, faults, training if receipt else None)


def record_altered(path: Path) -> Reason:
    return reason("record_altered", f"the record {path.name} does not match its digest")


def _record_faults(entry: Entry, found: Found | None) -> list[Reason]:
    if found is None:
        return [reason("record_altered", f"the record {entry.record} is gone")] if entry.record else []
    return [] if found.record else [record_altered(found.path)]
