"""Cuts the work of the eval and teach stages into batches, and saves each, so that a stage that was stopped goes on.

A batch's bounds and seeds follow from the recipe alone. So a resumed stage computes what an uninterrupted one would.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tuneproof.stages.stage import InferenceStage
from tuneproof.storage import CHECKPOINTS, Frozen, digest, flush_to_disk
from tuneproof.workers.contract import Reporter

T = TypeVar("T", bound=Frozen)
BATCH_LIMITS = {"cpu": (256, 2**14), "cuda": (2048, 2**21), "vllm": (2048, 2**21)}
"""A batch has at most this many episodes, and this many new tokens a turn. No sampler takes more at once."""


def prompts_per_batch(stage: InferenceStage, episodes_per_prompt: int) -> int:
    recipe = stage.recipe
    episodes, tokens = BATCH_LIMITS["vllm" if is_on_vllm(stage) else recipe.runtime.device]
    return max(1, min(episodes, tokens // recipe.max_new_tokens) // episodes_per_prompt)


def is_on_vllm(stage: InferenceStage) -> bool:
    """A server counts too, because it also schedules a large batch by itself."""
    return stage.recipe.runtime.sampler == "vllm" or stage.server is not None


class SavedBatches:
    """Keeps a stage's finished batches in files, a line for each. `adapter` is the digest of the one loaded."""

    def __init__(self, stage: InferenceStage, adapter: str | None, prompts: int, progress: Reporter) -> None:
        self._folder, self._identity = stage.folder / CHECKPOINTS, [stage.recipe.fingerprint, adapter]
        self._prompts, self._progress = prompts, progress
        self.earlier_seconds = 0.0
        """Earlier attempts spent this time on the batches that were kept."""

    def results(self, name: str, kind: type[T], size: int, work: Callable[[range], T]) -> list[T]:
        """Return what `work` makes of each batch of prompts' indices. It is called only for those not saved yet."""
        batches = [range(start, min(start + size, self._prompts)) for start in range(0, self._prompts, size)]
        lines = self._intact_lines(path := self._folder / f"{name}.jsonl", batches)
        self.earlier_seconds += sum(line["seconds"] for line in lines)
        if lines:
            for say in (self._progress.say, print):  # The stage's log keeps it.
                say(f"resuming after {batches[len(lines) - 1].stop} prompts")
        for batch in batches[len(lines) :]:
            started = time.monotonic()
            result = work(batch).plain()
            line = {"check": self._check(batch, result), "seconds": time.monotonic() - started, "result": result}
            with path.open("a") as file:
                file.write(json.dumps(line) + "\n")
            flush_to_disk([path])
            lines.append(line)
        return [kind.model_validate(line["result"]) for line in lines]

    def _check(self, batch: range, result: Any) -> str:
        return digest([self._identity, batch.start, batch.stop, result])

    def _intact_lines(self, path: Path, batches: list[range]) -> list[dict[str, Any]]:
        """Read up to the first line that is torn, damaged or another adapter's, and cut the file off there."""
        path.parent.mkdir(parents=True, exist_ok=True)
        lines, end = [], 0
        with path.open("a+b") as file:
            file.seek(0)
            for batch, text in zip(batches, file, strict=False):
                try:
                    line = json.loads(text)
                    is_intact = line["check"] == self._check(batch, line["result"]) and line["seconds"] >= 0
                except (ValueError, LookupError, TypeError):
                    break
                if not (is_intact and text.endswith(b"\n")):
                    break
                lines.append(line)
                end += len(text)
            file.truncate(end)
        return lines
