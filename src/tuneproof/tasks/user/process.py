"""Runs users' Python in a process of its own, where a hang can be ended and a crash survived."""

import json
import socket
import subprocess
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from tuneproof.errors import InputError
from tuneproof.tasks.time_limit import LONGEST_SECONDS
from tuneproof.tasks.user import code
from tuneproof.tasks.user.child import server
from tuneproof.tasks.user.code import NotInstalled, UserCode
from tuneproof.tasks.user.sandbox import sandboxed

IMPORT_SECONDS = 600
MAX_REPLY_BYTES = 2**26


class Stalled(InputError):
    """The process ran out of time, or ended."""


class UserProcess:
    """Speaks JSON with it, not pickle, which would let a sandboxed process run code out here."""

    def __init__(self, role: str, codes: Sequence[UserCode], seconds: float) -> None:
        self._name = ", ".join(map(str, codes))
        ours, theirs = socket.socketpair()
        command = [code.own().executable, "-B", "-P", "-m", server.__name__, str(theirs.fileno())]
        with ours, theirs:
            if is_sandboxed := any(code.sandboxed for code in codes):
                files = [path for code in codes for path in (code.main, *code.files.values()) if path]
                command = sandboxed(command, files)
            # Its prints go to standard error, because standard output is for JSON.
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2, start_new_session=is_sandboxed
            )
            self._connection = Connection(ours.detach())
        try:
            request = {"role": role, "names": [[str(code.main), code.name] for code in codes]}
            self.loaded = self.ask(request, "while it was imported", max(IMPORT_SECONDS, seconds))
        except BaseException:
            self.close()
            raise

    def ask(self, request: dict[str, Any], when: str, seconds: float) -> Any:
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            if not self._connection.poll(min(seconds, LONGEST_SECONDS)):
                remedy = "Mend it, or raise the task's `time_limit`."
                raise Stalled(f"{self._name} gave no result within {seconds:g} s {when}. {remedy}")
            outcome, value = json.loads(self._connection.recv_bytes(MAX_REPLY_BYTES))
        except (EOFError, OSError, ValueError):
            raise Stalled(f"{self._name} ended its process {when}. Make it return instead.") from None
        if outcome != "result":
            kind = NotInstalled if outcome == "missing package" else InputError
            raise kind(f"{self._name} failed {when}: {value}. Mend it and run again.")
        return value

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
