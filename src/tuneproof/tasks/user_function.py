"""Calls a user's scoring function in a process of its own, where a hang can be ended and a crash survived."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tuneproof.errors import InputError
from tuneproof.tasks import user_process
from tuneproof.tasks.example import Example

IMPORT_SECONDS = 600


class MissingPackage(InputError):
    """The user's file imports something that is not installed here."""


class UserFunction:
    def __init__(self, file: Path, name: str, time_limit: float) -> None:
        self._name, self._time_limit = f"{file}:{name}", time_limit
        ours, theirs = socket.socketpair()
        with theirs:
            # Its prints go to standard error, because standard output is for JSON.
            self._process = subprocess.Popen(
                [sys.executable, "-B", "-P", user_process.__file__, str(file), name, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
            )
        self._connection = Connection(ours.detach())
        try:
            self._receive("while it was imported", max(IMPORT_SECONDS, time_limit))
        except BaseException:
            self.close()
            raise

    def __call__(self, examples: Sequence[Example], completions: Sequence[str], seed: int = 0) -> list[float]:
        scores = []
        for index, (example, completion) in enumerate(zip(examples, completions, strict=True)):
            arguments = {
                "completion": completion,
                "answer": example.answer,
                "prompt": example.prompt,
                "row": example.model_dump(mode="json")["row"],
            }
            self._connection.send((f"{seed}/{index}", arguments))
            scores.append(self._receive(f"on the example at {example.place}", self._time_limit))
        return scores

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _receive(self, when: str, seconds: float) -> Any:
        if not self._connection.poll(seconds):
            raise InputError(
                f"{self._name} gave no result within {seconds:g} s {when}. Mend it, or raise the task's `time_limit`."
            )
        try:
            outcome, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise InputError(f"{self._name} ended its process {when}. Make it return a number instead.") from None
        if outcome != "result":
            kind = MissingPackage if outcome == "missing package" else InputError
            raise kind(f"{self._name} failed {when}: {value}. Mend it and run again.")
        return value
