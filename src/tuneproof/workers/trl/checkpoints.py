"""Checkpoints that can be trusted: transformers writes them, and a seal written afterwards vouches for each."""

import hashlib
import shutil
from pathlib import Path
from typing import Any, Literal

from transformers import TrainerCallback, set_seed

from tuneproof.errors import Interrupted
from tuneproof.proof.evidence import EVENTS, START, Tally
from tuneproof.storage import Frozen, altered_files, digest, file_digests, flush_to_disk
from tuneproof.workers import interruption
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.trl.journal import OPENING, first_events

CHECKPOINTS, SEAL = "checkpoints", "seal.json"
KEPT = 2


class Seal(Frozen):
    format: Literal[1]
    step: Tally
    files: dict[str, str]
    """Within the stage's folder: the checkpoint's own files, and the evidence of the starting model."""
    events: str
    """Digest of the event log up to `step`. Every total and average is derived from that log."""


def step_seed(seed: int, step: int) -> int:
    return int(digest([seed, step])[:8], 16)


def _events_digest(folder: Path, step: int) -> str:
    return hashlib.sha256(first_events(folder, step)).hexdigest()


def _newest_first(folder: Path) -> list[Path]:
    found = [path for path in (folder / CHECKPOINTS).glob("checkpoint-*") if path.name.partition("-")[2].isdecimal()]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def last_good(folder: Path, progress: Reporter) -> tuple[Path | None, int]:
    """The checkpoint to resume from, and its step. Damaged ones after it are removed."""
    for checkpoint in _newest_first(folder):
        try:
            seal = Seal.read(checkpoint / SEAL)
            damaged = altered_files(folder, seal.files)
            damaged += [] if _events_digest(folder, seal.step) == seal.events else [EVENTS]
        except (OSError, ValueError):
            damaged = [SEAL]
        if not damaged:
            progress.say(f"resuming after step {seal.step}")
            return checkpoint, seal.step
        progress.say(f"passing over {checkpoint.name}: {Path(damaged[0]).name} is incomplete or damaged")
        shutil.rmtree(checkpoint)
    return None, 0


class Resumable(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The random state is a function of the step, so a resumed run draws what an uninterrupted one would.
        set_seed(step_seed(args.seed, state.global_step))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = (control.should_save or interruption.is_requested()) and not control.should_training_stop

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        checkpoint = self.folder / CHECKPOINTS / f"checkpoint-{step}"
        files = [*checkpoint.rglob("*"), *(self.folder / START).iterdir(), self.folder / OPENING]
        flush_to_disk([*files, self.folder / EVENTS])
        seal = Seal(
            format=1, step=step, files=file_digests(self.folder, files), events=_events_digest(self.folder, step)
        )
        seal.write(checkpoint / SEAL)
        for old in _newest_first(self.folder)[KEPT:]:
            shutil.rmtree(old)
        if interruption.is_requested():
            raise Interrupted
