"""Keeps what a server or a judge has answered, so that no stage pays for it again."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from tuneproof.stages.placement import Server
from tuneproof.storage import digest, write_atomically

LOCK_DIGITS = 3
"""Questions whose digests begin alike share a lock, which bounds the number of lock files."""


class ReplyCache:
    """A file of JSON values by the digest of their question. Threads and processes may add to it at once."""

    def __init__(self, path: Path) -> None:
        self._path, self._using, self._bytes_read = path, threading.Lock(), 0
        self.replies: dict[str, Any] = {}
        self.refresh()

    def refresh(self) -> None:
        """Read what other processes have added."""
        if not self._path.exists():
            return
        with self._using, self._file_lock(), self._path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                with suppress(ValueError, TypeError):  # What is torn or damaged is asked again.
                    key, reply, check = json.loads(line)
                    if check == digest([key, reply])[:8]:
                        self.replies[key] = reply
            self._bytes_read = file.tell()

    def add(self, replies: dict[str, Any]) -> None:
        lines = [json.dumps([key, reply, digest([key, reply])[:8]]) for key, reply in replies.items()]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._using, self._file_lock():
            self.replies |= replies
            with self._path.open("a") as file:
                file.write("".join(f"\n{line}" for line in lines))

    def asking(self, key: str) -> BaseFileLock:
        """Return the lock to hold while a question is asked, so that a stage beside this one waits for the reply."""
        return FileLock(self._path.parent / ".locks" / key[:LOCK_DIGITS], fallback_to_soft=False)

    def clear(self) -> None:
        self.replies, self._bytes_read = {}, 0
        self._path.unlink(missing_ok=True)

    def _file_lock(self) -> BaseFileLock:
        return FileLock(self._path.with_suffix(".lock"), fallback_to_soft=False)


def shared_replies(server: Server) -> ReplyCache | None:
    """Return the server's replies to every stage of the results folder."""
    if not server.replies:
        return None
    write_atomically(server.replies.with_name(".gitignore"), "*\n")  # They hold text, and `check` may come first.
    return ReplyCache(server.replies)
