"""Defines and reads records and manifests: the small, committed files that a leaderboard is built from."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import field_validator

from tuneproof.config.pipeline import USUAL_MARGIN
from tuneproof.errors import InputError
from tuneproof.planning.plan import Role
from tuneproof.proof.verdict import Claim, Verdict
from tuneproof.stages.payments import Paid
from tuneproof.stages.race import Race
from tuneproof.stages.receipts import PREFIX, RECIPE, Cost, Label
from tuneproof.stages.recipes import Split
from tuneproof.stages.scores import JudgeCalls, Overlap, Scores
from tuneproof.stages.store import Store
from tuneproof.storage import Frozen, added_later, digest, write_atomically
from tuneproof.tasks.judge_trial import Agreement

MANIFEST, RECORDS = "manifest.json", "records"
CURVE_POINTS = 100
"""A training curve has at most this many points."""
PRIVATE_REWARD = re.compile(r'"(command:|[/~])(?:\\.|[^"\\])*"')
"""A command or a path, as version 0.1 wrote it into the name of a sweep's candidate."""
SharedItems = dict[str, dict[str, int]]
"""The number of test items that two tasks have in common, by their names. A pair that is left out has none."""


class CurvePoint(Frozen):
    """The validation score after `step` updates. Step 0 is the model that the training started from."""

    step: int
    work_seconds: float
    """The training's own work up to that step, without that of a parent or a teacher's stages."""
    score: float


class TrainingSummary(Frozen):
    steps: int
    tokens: int
    curves: dict[str, list[float | None]]
    """Each point is the mean over an equal span of steps, or None where no value was finite."""
    overlap: Overlap | None
    notes: dict[str, str]
    work_seconds: float | None = added_later(None)
    """The core-seconds or card-seconds of all its steps, those after `kept_step` included."""
    kept_step: int | None = added_later(None)
    """With `keep = "best"`, the adapter is that of this step."""
    curve: list[CurvePoint] = added_later([])


class JudgeRecord(Frozen):
    """How a judge that scored one of a run's stages fared in its trial, and how often it was called."""

    model: str
    use: Literal["grader", "reward"]
    trial: str
    agreement: Agreement
    calls: dict[str, JudgeCalls]
    """The calls of that stage and of the trial. The keys, like `trial`, are the starts of fingerprints."""


class Record(Frozen):
    """The score of one run and seed, or its rejection.

    Format 1 has the plain hashes of the stage folders. Only format 2 is published, which concealing.py makes of it.
    """

    format: Literal[1, 2] = 1
    label: Label
    """What the run was called when the record was published."""
    fingerprints: dict[str, str] = added_later({})
    """The fingerprint of each recipe, which in format 2 cannot be computed from it."""
    recipes: dict[str, dict[str, Any]]
    """The recipes by kind: train, prove, eval, train_data and eval_data."""
    verdict: Verdict | None = None
    training: TrainingSummary | None = None
    scores: Scores | None = None
    cost: dict[str, Cost]
    reproductions: dict[str, dict[str, Claim]] = added_later({})
    """By the kind of stage and then by role, this says how each adapter that was loaded reproduced its probe."""
    judges: list[JudgeRecord] = added_later([])
    overlap: Overlap | None = added_later(None)
    """What was removed from the rows that its shots or its guesses come from. A training has its own."""
    earlier_rounds: list["Record"] = added_later([])
    """A run that teaches itself has a record without scores for each round before its last."""
    paid: dict[str, list[Paid]] = added_later({})
    """What servers charged its stages and its judges' trials, by the start of each one's fingerprint."""

    @property
    def rounds(self) -> list["Record"]:
        return [*self.earlier_rounds, self]

    @property
    def date(self) -> str | None:
        """When its last stage ended, as `Cost.ended` has it."""
        return max((cost.ended for cost in self.cost.values() if cost.ended), default=None)

    @property
    def day(self) -> str | None:
        return self.date and self.date.partition("T")[0]

    @property
    def training_overlap(self) -> Overlap | None:
        return self.training.overlap if self.training else self.overlap

    @field_validator("label")
    @classmethod
    def _public_label(cls, label: Label) -> Label:
        return _without_private_rewards(label, None)

    def fingerprint(self, kind: str) -> str | None:
        if self.format == 2:
            return self.fingerprints.get(kind)
        return digest(self.recipes[kind]) if kind in self.recipes else None

    def write(self, path: Path) -> None:
        body = self.plain()
        write_atomically(path, json.dumps({"digest": digest(body), **body}, indent=1) + "\n")

    def publish(self, folder: Path) -> str:
        """Write the record and return its file's name, whose digest keeps copies from two machines apart."""
        name = _name(str(self.fingerprint("eval") or self.fingerprint("prove")), digest(self.plain()))
        # A record that was edited stays as it is, for `verify` to find.
        if not (folder / RECORDS / name).exists():
            self.write(folder / RECORDS / name)
        return name


def _without_private_rewards(label: Label, seen: list[str] | None) -> Label:
    """Replace each command or path in a label of version 0.1. With the list of those `seen` so far, number them."""

    def public_name(found: re.Match[str]) -> str:
        kind = "command" if found[1] == "command:" else "file"
        if seen is None:
            return f'"{kind}"'
        if found[0] not in seen:
            seen.append(found[0])
        return f'"{kind} {seen.index(found[0]) + 1}"'

    before, key, rewards = (label.variant or "").partition("reward = ")
    return label.replace(variant=before + key + PRIVATE_REWARD.sub(public_name, rewards)) if key else label


def _name(fingerprint: str, body_digest: str) -> str:
    return f"{fingerprint[:PREFIX]}-{body_digest[:PREFIX]}.json"


def read_record(path: Path) -> Record | None:
    """Return the record, or None if the file is no longer what was published under its name."""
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
    if isinstance(body, dict) and isinstance(version := body.get("format"), int) and version > 2:
        raise InputError(f"{path}: format {version} is from a later version of tuneproof. Upgrade tuneproof.")


class ManifestEntry(Frozen):
    """One run and seed, and the fingerprints of its stages."""

    label: Label
    method: str
    role: Role
    parent: str | None
    train: str | None
    prove: str | None
    eval: str
    record: str | None
    """The pipeline's last run published this record. Another with the same fingerprints is a reproduction."""
    blocked: bool
    skipped: bool = False
    """Its gate found no reward, or it had no reply of its own to learn from, or so had a run that it builds on."""
    has_own_reward: bool = added_later(False)
    """It trains on something besides the grader. Its record cannot tell that of two functions with one name."""
    made_with: tuple[str, ...] = added_later(())
    """If set, the run was not asked for, and keeps the record that it got with this other software or device."""


class PublishedRace(Frozen):
    task: str
    model: str
    race: Race
    paid: dict[str, dict[str, list[Paid]]] = added_later({})
    """By run, what servers charged its candidates, which have no records. It is laid out like a record's."""


class Manifest(Frozen):
    """The fingerprints that are current for one pipeline."""

    format: Literal[1, 2] = 2
    owner: str | None = added_later(None)
    """The pipeline file, as a path from the results folder. See folders.py."""
    split: Split
    weights: dict[str, float]
    entries: list[ManifestEntry]
    stages: list[str]
    """Every stage of the plan, data included."""
    shared_items: SharedItems | None = added_later(None)
    """None in format 1, where the records' ids tell it."""
    margin: float = added_later(USUAL_MARGIN)
    """In points."""
    races: list[PublishedRace] = added_later([])

    @field_validator("entries")
    @classmethod
    def _public_labels(cls, entries: list[ManifestEntry]) -> list[ManifestEntry]:
        seen: list[str] = []
        return [entry.replace(label=_without_private_rewards(entry.label, seen)) for entry in entries]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        _require_known_format(body := json.loads(path.read_bytes()), path)
        return Manifest.model_validate(body)
    except ValueError:
        raise InputError(f"{path}: not a valid manifest. Restore it, or run its pipeline again.") from None


def pipeline_folders(results: Path) -> list[Path]:
    """Return the folder of each pipeline in a results folder, or `results` itself if it is one pipeline's."""
    return [results] if (results / MANIFEST).exists() else sorted(path.parent for path in results.glob(f"*/{MANIFEST}"))


class RecordFile(NamedTuple):
    path: Path
    record: Record | None
    """None if the file was altered."""


class RecordStore:
    """Finds a pipeline's records by fingerprint."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted((folder / RECORDS).glob("[!.]*.json"))
        self._by_fingerprint: dict[str, list[Path]] = {}
        for path in self.paths:
            self._by_fingerprint.setdefault(path.name[:PREFIX], []).append(path)

    def find(self, prove: str | None, evaluation: str | None, preferred: str | None = None) -> RecordFile | None:
        """Return the score or the rejection that these stages led to. `preferred` names the file to try first."""
        keys = [fingerprint[:PREFIX] for fingerprint in (evaluation, prove) if fingerprint]
        paths = [path for key in keys for path in self._by_fingerprint.get(key, [])]
        for path in sorted(paths, key=lambda path: path.name != preferred):
            record = read_record(path)
            if record is None or (
                record.fingerprint("prove") == prove and record.fingerprint("eval") in (evaluation, None)
            ):
                return RecordFile(path, record)
        return None


def superseded_records(folder: Path, manifest: Manifest) -> list[tuple[Path, Record]]:
    """Return the intact records of recipes that the pipeline no longer has, the latest first."""
    current = {fingerprint[:PREFIX] for fingerprint in manifest.stages}
    paths = [path for path in RecordStore(folder).paths if path.name[:PREFIX] not in current]
    found = [(path, record) for path in paths if (record := read_record(path))]
    found.sort(key=lambda pair: pair[1].label.seed or 0)
    return sorted(found, key=lambda pair: pair[1].date or "", reverse=True)


def stored_recipe(stage: Path | None) -> dict[str, Any]:
    """Return a stage's recipe as whichever version stored it, or nothing if the file is missing or damaged."""
    try:
        return dict(json.loads((stage / RECIPE).read_bytes())) if stage else {}
    except (OSError, ValueError, TypeError):
        return {}


def local_recipes(record: Record, store: Store) -> dict[str, dict[str, Any]]:
    """Return a record's recipes with their plain digests. In format 2, only those whose stages are here have them."""
    if record.format == 1:
        return record.recipes
    stored = {kind: stored_recipe(store.find(fingerprint)) for kind, fingerprint in record.fingerprints.items()}
    return {kind: recipe for kind, recipe in stored.items() if digest(recipe) == record.fingerprints[kind]}


def records_with_trainings(results: Path) -> Iterator[tuple[RecordFile, Path | None]]:
    """Yield every record of every pipeline, with the train stage that it describes if that is on this machine."""
    store = Store(results)
    for path in sorted(results.glob(f"*/{RECORDS}/[!.]*.json")):
        record = read_record(path)
        # A damaged record is still named after its evaluation or proof, whose recipe names the training.
        train = record.fingerprint("train") if record else stored_recipe(store.find(path.name)).get("train")
        yield RecordFile(path, record), store.find(train)
