"""Keeps what a server or a judge has answered, so that a stage that failed pays for nothing twice."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from tuneproof.stages.receipts import RECEIPT
from tuneproof.stages.stage import Stage
from tuneproof.storage import digest
from tuneproof.workers.training.checkpoints import CHECKPOINTS


class ReplyCache:
    """A file of JSON values by the digest of their question. Threads and processes may add to it at once."""

    def __init__(self, path: Path) -> None:
        self._path, self._adding = path, threading.Lock()
        self.replies: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError):  # What is torn or damaged is asked again.
                key, reply, check = json.loads(line)
                if check == digest([key, reply])[:8]:
                    self.replies.setdefault(key, reply)

    def add(self, replies: dict[str, Any]) -> None:
        lines = [json.dumps([key, reply, digest([key, reply])[:8]]) for key, reply in replies.items()]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._adding, FileLock(self._path.with_suffix(".lock"), fallback_to_soft=False):
            self.replies |= replies
            with self._path.open("a") as file:
                file.write("".join(f"\n{line}" for line in lines))

    def clear(self) -> None:
        self.replies = {}
        self._path.unlink(missing_ok=True)


def stage_replies(stage: Stage, role: str) -> ReplyCache | None:
    """Return the replies of the server in that role, which go with the stage's checkpoints when it is finished.

    A finished stage, which `chat` may open, keeps none.
    """
    return (
        None if (stage.folder / RECEIPT).exists() else ReplyCache(stage.folder / CHECKPOINTS / f"{role} replies.jsonl")
    )
