"""Lets every backend resume safely: a trainer writes a checkpoint, and a seal written afterwards vouches for it."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from tuneproof.proof.evidence import EVENTS, START, Tally
from tuneproof.stages.scores import REPRODUCTIONS
from tuneproof.stages.stage import TrainStage
from tuneproof.storage import CHECKPOINTS, Frozen, altered_files, digest, file_digests, flush_to_disk, newest_first
from tuneproof.workers.contract import Reporter
from tuneproof.workers.training.event_log import STARTING_STATE, first_events

SNAPSHOTS, SEAL = "snapshots", "seal.json"
KEPT = 2


class Seal(Frozen):
    format: Literal[1]
    step: Tally
    files: dict[str, str]
    """The digests of the checkpoint, the starting model and the snapshots, by path within the stage."""
    events: str
    """The digest of the event log up to `step`. Every total and average is derived from that log."""


def step_seed(seed: int, step: int) -> int:
    return int(digest([seed, step])[:8], 16)


def _events_digest(folder: Path, step: int) -> str:
    return hashlib.sha256(first_events(folder, step)).hexdigest()


def damaged_files(folder: Path, checkpoint: Path) -> list[str]:
    """Return the files that are not as the checkpoint's seal says, or the seal's own name if it cannot be read."""
    try:
        sealed = Seal.read(checkpoint / SEAL)
        damaged = altered_files(folder, sealed.files)
        return damaged if _events_digest(folder, sealed.step) == sealed.events else [*damaged, EVENTS]
    except (OSError, ValueError):
        return [SEAL]


def last_good(stage: TrainStage, progress: Reporter) -> tuple[Path | None, int]:
    """Return the checkpoint to resume from, and its step: the stage's own, or else that of a shorter training."""
    checkpoint = _last_own(stage, progress) or _copy_of_a_shorter(stage)
    if not checkpoint:
        return None, 0
    step = Seal.read(checkpoint / SEAL).step
    for say in (progress.say, print):  # The stage's log keeps it.
        say(f"resuming after step {step}")
    return checkpoint, step


def _last_own(stage: TrainStage, progress: Reporter) -> Path | None:
    """Remove those after it: the damaged ones, and that of the last step, from which a trainer would take one more."""
    for checkpoint in newest_first(stage.folder / CHECKPOINTS):
        if damaged := damaged_files(stage.folder, checkpoint):
            progress.say(f"passing over {checkpoint.name}: {Path(damaged[0]).name} is incomplete or damaged")
        elif Seal.read(checkpoint / SEAL).step < stage.recipe.settings.steps:
            return checkpoint
        shutil.rmtree(checkpoint)
    return None


def _copy_of_a_shorter(stage: TrainStage) -> Path | None:
    for shorter in stage.shorter:
        for checkpoint in newest_first(shorter / CHECKPOINTS)[:1]:
            copy = stage.folder / checkpoint.relative_to(shorter)
            with suppress(OSError):  # Another training that goes on from it may remove it meanwhile.
                shutil.copytree(checkpoint, copy)
                shutil.copytree(shorter / START, stage.folder / START, dirs_exist_ok=True)
                for name in (EVENTS, STARTING_STATE, REPRODUCTIONS):  # Only a run with a parent has the last.
                    shutil.copy(shorter / name, stage.folder)
            if not damaged_files(stage.folder, copy):
                return copy
            shutil.rmtree(copy, ignore_errors=True)
    return None


def seal(folder: Path, checkpoint: Path, step: int) -> None:
    """Vouch for a checkpoint that is whole and for the snapshots so far, and remove the oldest checkpoint."""
    seals = [snapshot / SEAL for snapshot in snapshots(folder, step).values()]
    # Their digests are copied, because to hash every snapshot at every checkpoint would take quadratic time.
    known = {name: value for path in seals for name, value in Seal.read(path).files.items()}
    _write_seal(folder, checkpoint, step, [*(folder / START).iterdir(), folder / STARTING_STATE, *seals], known)
    for old in newest_first(folder / CHECKPOINTS)[KEPT:]:
        shutil.rmtree(old)


def _write_seal(folder: Path, sealed: Path, step: int, others: list[Path], known: dict[str, str]) -> None:
    files = [*sealed.rglob("*"), *others]
    flush_to_disk([*files, folder / EVENTS])
    digests = file_digests(folder, files) | known
    Seal(format=1, step=step, files=digests, events=_events_digest(folder, step)).write(sealed / SEAL)


def snapshots(folder: Path, step: int) -> dict[int, Path]:
    """Return the folders of the snapshots up to `step`, by step. An interrupted attempt may have left later ones."""
    found = {int(path.name): path for path in (folder / CHECKPOINTS / SNAPSHOTS).glob("[0-9]*")}
    return {number: found[number] for number in sorted(found) if number <= step}


@contextmanager
def writing_snapshot(folder: Path, step: int) -> Iterator[Path]:
    """Yield an empty folder for what validation.py keeps of a step, and then seal it."""
    snapshot = folder / CHECKPOINTS / SNAPSHOTS / str(step)
    shutil.rmtree(snapshot, ignore_errors=True)
    snapshot.mkdir(parents=True)
    yield snapshot
    _write_seal(folder, snapshot, step, [], {})
