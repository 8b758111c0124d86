"""Finds the score that a stage's folder stands for, current or superseded, for `show` and `compare`."""

import re
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.proof.evidence import ADAPTER
from tuneproof.records.files import RECORDS, ManifestEntry, read_record
from tuneproof.records.runs import RunResult, run_of_stage
from tuneproof.stages.receipts import PREFIX, read_receipt
from tuneproof.stages.store import STAGES

STAGE_NAME = re.compile(rf"[a-z]+-.*-[0-9a-f]{{{PREFIX}}}")
IMPORT_IT = 'enter its export as a run with `method = "import"`, which scores it on today\'s test set'


def stage_named(name: str) -> Path | None:
    """Return the stage that a command line's word leads to, whether or not it is here. None if it is a run's name."""
    path = Path(name).resolve()
    path = path.parent if path.name == ADAPTER else path
    return path if STAGE_NAME.fullmatch(path.name) else None


def result_of_stage(stage: Path) -> RunResult:
    """Return the run of a train or an eval stage. It may be rejected, or have no score."""
    if not stage.is_dir():
        raise InputError(
            f"{stage}: there is no such folder. Stages are not committed, and records alone do not tell which items "
            f"two test sets share. Copy results/{STAGES}/ from the machine that scored the run, or {IMPORT_IT}."
        )
    if stage.parent.name != STAGES or not stage.name.startswith(("train-", "eval-")):
        raise InputError(f"{stage}: it is not a run's folder. Name a train or an eval stage in a results folder.")
    if result := run_of_stage(stage) if stage.name.startswith("train-") else _result_of_evaluation(stage):
        return result
    raise InputError(f"{stage}: no intact record describes it. Restore its record, or {IMPORT_IT}.")


def _result_of_evaluation(stage: Path) -> RunResult | None:
    """Go by the records alone, because the run may have no training, or that may have been removed."""
    paths = sorted(stage.parent.parent.glob(f"*/{RECORDS}/{stage.name[-PREFIX:]}-*.json"))
    records = {path: record for path in paths if (record := read_record(path))}
    if not (records and (receipt := read_receipt(stage))):
        return None
    # A record with another cost is from another machine's evaluation, whose replies may differ from these.
    path = max(records, key=lambda path: records[path].cost.get("eval") == receipt.cost)
    record = records[path]
    entry = ManifestEntry(
        label=record.label,
        method="",
        role="ranked",
        parent=None,
        train=record.fingerprint("train"),
        prove=record.fingerprint("prove"),
        eval=receipt.fingerprint,
        record=path.name,
        blocked=False,
    )
    return RunResult(entry, path, record, faults=[], training=None, is_current=False)
