"""Lets every backend resume safely: a trainer writes a checkpoint, and a seal written afterwards vouches for it."""

import hashlib
import shutil
from pathlib import Path
from typing import Literal

from tuneproof.proof.evidence import EVENTS, START, Tally
from tuneproof.storage import Frozen, altered_files, digest, file_digests, flush_to_disk, newest_first
from tuneproof.workers.contract import Reporter
from tuneproof.workers.training.event_log import STARTING_STATE, first_events

CHECKPOINTS, SEAL = "checkpoints", "seal.json"
KEPT = 2


class Seal(Frozen):
    format: Literal[1]
    step: Tally
    files: dict[str, str]
    """These are the digests of the checkpoint's files and the starting model's, by path within the stage's folder."""
    events: str
    """This is the digest of the event log up to `step`. Every total and average is derived from that log."""


def step_seed(seed: int, step: int) -> int:
    return int(digest([seed, step])[:8], 16)


def _events_digest(folder: Path, step: int) -> str:
    return hashlib.sha256(first_events(folder, step)).hexdigest()


def last_good(folder: Path, progress: Reporter) -> tuple[Path | None, int]:
    """Return the checkpoint to resume from, and its step. Damaged ones after it are removed."""
    for checkpoint in newest_first(folder / CHECKPOINTS):
        try:
            seal = Seal.read(checkpoint / SEAL)
            damaged = altered_files(folder, seal.files)
            if _events_digest(folder, seal.step) != seal.events:
                damaged.append(EVENTS)
        except (OSError, ValueError):
            damaged = [SEAL]
        if not damaged:
            for say in (progress.say, print):  # The stage's log keeps it.
                say(f"resuming after step {seal.step}")
            return checkpoint, seal.step
        progress.say(f"passing over {checkpoint.name}: {Path(damaged[0]).name} is incomplete or damaged")
        shutil.rmtree(checkpoint)
    return None, 0


def seal(folder: Path, checkpoint: Path, step: int) -> None:
    """Vouch for a checkpoint that is whole, and remove the oldest."""
    files = [*checkpoint.rglob("*"), *(folder / START).iterdir(), folder / STARTING_STATE]
    flush_to_disk([*files, folder / EVENTS])
    vouched = Seal(format=1, step=step, files=file_digests(folder, files), events=_events_digest(folder, step))
    vouched.write(checkpoint / SEAL)
    for old in newest_first(folder / CHECKPOINTS)[KEPT:]:
        shutil.rmtree(old)
