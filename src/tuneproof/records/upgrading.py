"""Rewrites a pipeline's records and manifest in format 2, for `tuneproof leaderboard --upgrade`. It needs no data."""

from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.records.concealing import concealed
from tuneproof.records.files import MANIFEST, RECORDS, Manifest, RecordStore, read_manifest, read_record
from tuneproof.records.runs import current_runs
from tuneproof.records.shared_items import known_shared_items


def earlier_records(folder: Path) -> list[Path]:
    """Return the intact records that are of format 1."""
    # Every run asks this, so the records that say at once that they are of format 2 are not parsed.
    others = [path for path in RecordStore(folder).paths if b'\n "format": 2,' not in path.read_bytes()[:100]]
    return [path for path in others if (record := read_record(path)) and record.format == 1]


def upgrade_advice(folder: Path) -> str | None:
    """Return the line that tells of a pipeline's records of format 1, if it has any."""
    if not (paths := earlier_records(folder)):
        return None
    return (
        f"{len(paths)} records of {folder.resolve().name} are of format 1, by which a guess of a test prompt can be "
        "confirmed. Rewrite them with `tuneproof leaderboard --upgrade`."
    )


def upgrade(folder: Path) -> int:
    """Rewrite the records of format 1, and return their number.

    The new records are written first, then the manifest that names them, and only then are the old ones removed. So
    the folder gives the same scores wherever this is cut short, and another call finishes the work.
    """
    manifest, runs, shared = read_manifest(folder), list(current_runs(folder)), known_shared_items(folder)
    renamed = {path.name: _rewritten(path) for path in earlier_records(folder)}
    # Of several reproductions that no entry names, the first by name counts. The new names may sort otherwise.
    used = [run.record_path.name if run.record_path else run.entry.record for run in runs]
    entries = [
        run.entry.replace(record=renamed.get(name or "", run.entry.record))
        for run, name in zip(runs, used, strict=True)
    ]
    Manifest(**dict(manifest) | {"format": 2, "entries": entries, "shared_items": shared}).write(folder / MANIFEST)
    for name in renamed:
        (folder / RECORDS / name).unlink()
    return len(renamed)


def _rewritten(path: Path) -> str:
    record = read_record(path)
    assert record
    new = path.with_name(concealed(record).publish(path.parents[1]))
    if not read_record(new):
        raise InputError(f"{new} does not match its digest, and would replace {path.name}. Remove it, and try again.")
    return new.name
