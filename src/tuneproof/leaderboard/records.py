"""Records and manifests: the small files that are committed, and all that a leaderboard is built from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tuneproof.errors import InputError
from tuneproof.planning.plan import Role
from tuneproof.proof.verdict import Verdict
from tuneproof.stages.receipts import PREFIX, RECIPE, Cost, Label
from tuneproof.stages.recipes import Split
from tuneproof.stages.scores import Overlap, Scores
from tuneproof.stages.store import Store
from tuneproof.storage import Frozen, digest, write_atomically

MANIFEST, RECORDS = "manifest.json", "records"


class TrainingSummary(Frozen):
    steps: int
    tokens: int
    curves: dict[str, list[float | None]]
    """Means over equal spans of steps. None where a value was not finite."""
    overlap: Overlap | None
    notes: dict[str, str]


class Record(Frozen):
    """The score of one run and seed, or its rejection. It holds hashes of the items, never their text."""

    format: Literal[1] = 1
    label: Label
    """What the run was called when this was published."""
    recipes: dict[str, dict[str, Any]]
    """By role, exactly as stored: train, prove, eval, and the data of the first and the last."""
    verdict: Verdict | None = None
    training: TrainingSummary | None = None
    scores: Scores | None = None
    cost: dict[str, Cost]

    def fingerprint(self, role: str) -> str | None:
        return digest(self.recipes[role]) if role in self.recipes else None

    def publish(self, folder: Path) -> str:
        """Returns the file's name: fingerprint and digest, so that copies from two machines never collide."""
        body = self.plain()
        name = _name(str(self.fingerprint("eval") or self.fingerprint("prove")), digest(body))
        # A record that was edited stays as it is, for `verify` to find.
        if not (folder / RECORDS / name).exists():
            write_atomically(folder / RECORDS / name, json.dumps({"digest": digest(body), **body}, indent=1) + "\n")
        return name


def _name(fingerprint: str, body_digest: str) -> str:
    return f"{fingerprint[:PREFIX]}-{body_digest[:PREFIX]}.json"


def read_record(path: Path) -> Record | None:
    """None if it is not, the record that was published under this name."""
    try:
        body = json.loads(path.read_bytes())
        if body.pop("digest") != (actual := digest(body)) or path.name != _name(path.name, actual):
            return None
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        return None
    _require_known_format(body, path)
    try:
        return Record.model_validate(body)
    except ValueError:
        raise InputError(f"{path}: it is intact, but from a later version of tuneproof. Upgrade tuneproof.") from None


def _require_known_format(body: Any, path: Path) -> None:
    if isinstance(body, dict) and isinstance(version := body.get("format"), int) and version > 1:
        raise InputError(f"{path}: format {version} is from a later version of tuneproof. Upgrade tuneproof.")


class ManifestEntry(Frozen):
    label: Label
    method: str
    role: Role
    parent: str | None
    train: str | None
    prove: str | None
    eval: str
    record: str | None
    """The record that the pipeline's last run published. Another with the same fingerprints is a reproduction."""
    blocked: bool
    skipped: bool = False
    """By its gate, or by that of a run that it builds on."""


class Manifest(Frozen):
    """The fingerprints that are current for one pipeline."""

    format: Literal[1] = 1
    split: Split
    weights: dict[str, float]
    entries: list[ManifestEntry]
    stages: list[str]
    """Every stage of the plan, data included."""


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        _require_known_format(body := json.loads(path.read_bytes()), path)
        return Manifest.model_validate(body)
    except ValueError:
        raise InputError(f"{path}: not a valid manifest. Restore it, or run its pipeline again.") from None


def pipeline_folders(results: Path) -> list[Path]:
    """`results` is a results folder, or one pipeline's folder in it."""
    return [results] if (results / MANIFEST).exists() else sorted(path.parent for path in results.glob(f"*/{MANIFEST}"))


class Found(NamedTuple):
    path: Path
    record: Record | None
    """None if the file was altered."""


class RecordStore:
    """A pipeline's records, found by fingerprint."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted((folder / RECORDS).glob("[!.]*.json"))
        self._by_fingerprint: dict[str, list[Path]] = {}
        for path in self.paths:
            self._by_fingerprint.setdefault(path.name[:PREFIX], []).append(path)

    def find(self, prove: str | None, evaluation: str | None, preferred: str | None = None) -> Found | None:
        """The score or the rejection that these stages led to."""
        keys = [fingerprint[:PREFIX] for fingerprint in (evaluation, prove) if fingerprint]
        paths = [path for key in keys for path in self._by_fingerprint.get(key, [])]
        for path in sorted(paths, key=lambda path: path.name != preferred):
            record = read_record(path)
            if record is None or (
                record.fingerprint("prove") == prove and record.fingerprint("eval") in (evaluation, None)
            ):
                return Found(path, record)
        return None

    def superseded(self, manifest: Manifest) -> list[Path]:
        current = {fingerprint[:PREFIX] for fingerprint in manifest.stages}
        return [path for path in self.paths if path.name[:PREFIX] not in current]


def stored_recipe(stage: Path | None) -> dict[str, Any]:
    """Return a stage's recipe as whichever version stored it, or nothing if the file is missing or damaged."""
    try:
        return dict(json.loads((stage / RECIPE).read_bytes())) if stage else {}
    except (OSError, ValueError, TypeError):
        return {}


def records_with_trainings(results: Path) -> Iterator[tuple[Found, Path | None]]:
    """Yield every record of every pipeline, with the train stage that it describes if that is on this machine."""
    store = Store(results)
    for path in sorted(results.glob(f"*/{RECORDS}/[!.]*.json")):
        record = read_record(path)
        # A damaged record is still named after its evaluation or proof, whose recipe names the training.
        train = record.fingerprint("train") if record else stored_recipe(store.find(path.name)).get("train")
        yield Found(path, record), store.find(train)
