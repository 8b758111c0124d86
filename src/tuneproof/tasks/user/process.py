"""Runs users' Python in a child process (child/server.py), where a hang can be ended and a crash survived."""

import json
import os
import socket
import subprocess
from collections.abc import Sequence
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from tuneproof.errors import InputError
from tuneproof.tasks.time_limit import LONGEST_SECONDS
from tuneproof.tasks.user.child import server
from tuneproof.tasks.user.code import DECIDE, TOO_SLOW, NotInstalled, UserCode, user_python
from tuneproof.tasks.user.descendants import kill_all
from tuneproof.tasks.user.guard import EditGuard
from tuneproof.tasks.user.opened import OpenedFiles
from tuneproof.tasks.user.sandbox import sandbox_variables, sandboxed

IMPORT_SECONDS = 600
MAX_REPLY_BYTES = 2**26


class Stalled(InputError):
    """The child process ran out of time, or ended."""


class UserProcess:
    """Starts a child process in one of the roles that `program` serves, and sends it requests.

    They speak JSON, because pickle would let a sandboxed process run code out here.
    """

    def __init__(self, role: str, codes: Sequence[UserCode], seconds: float, program: ModuleType = server) -> None:
        self._name = ", ".join(map(str, codes))
        self._codes, self._guard = codes, EditGuard(codes)
        self._opened = OpenedFiles(codes)
        parent_end, child_end = socket.socketpair()
        command = [user_python().executable, "-B", "-P", "-m", program.__name__, str(child_end.fileno())]
        with parent_end, child_end:
            is_sandboxed = any(code.sandboxed for code in codes)
            if is_sandboxed:
                files = [path for code in codes for path in (code.main, *code.files.values()) if path]
                files += [path for code in codes if code.packaged for path in code.package_files]
                command = sandboxed(command, files)
            # The rows of `prepare` are fingerprinted, so the order of a set must be the same in every plan.
            variables = self._opened.variables | ({"PYTHONHASHSEED": "0"} if role == "prepare" else {})
            self._process = subprocess.Popen(
                command,
                env=sandbox_variables(codes) if is_sandboxed else os.environ | variables,
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Its prints go to standard error, because standard output is for JSON.
                start_new_session=True,
            )
            self._connection = Connection(parent_end.detach())
        try:
            request: dict[str, Any] = {"role": role, "names": [[str(code.main), code.name] for code in codes]}
            request["may_execute"] = all(code.may_execute for code in codes)
            if codes[0].packaged:
                request["packaged"] = codes[0].packaged.plain()
            self.description = self.ask(request, "while it was imported", max(IMPORT_SECONDS, seconds))
        except BaseException:
            self.close()
            raise

    def ask(self, request: dict[str, Any], when: str, seconds: float) -> Any:
        """Return the child's result. An error says `when` it happened, such as "on the example at line 3"."""
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            if not self._connection.poll(min(seconds, LONGEST_SECONDS)):
                raise Stalled(f"{self._name} gave no result within {seconds:g} s {when}. {TOO_SLOW}")
            outcome, value = json.loads(self._connection.recv_bytes(MAX_REPLY_BYTES))
        except (EOFError, OSError, ValueError):
            raise Stalled(f"{self._name} ended its process {when}. Make it return instead.") from None
        finally:
            self._guard.check()
            self._opened.check()
        if outcome != "result":
            for code in self._codes:
                value = code.without_secrets(str(value))
            if outcome == "unfit":
                raise InputError(f"{self._name} does not fit: {value}")
            if outcome == "executes":
                raise InputError(f"{self._name} {value}, {when}. {DECIDE}")
            if self._codes[0].sandboxed and ("FileNotFoundError" in value or "unable to open" in value):
                value += ". In the sandbox it sees only the files that `files` names"
            kind = NotInstalled if outcome == "missing package" else InputError
            raise kind(f"{self._name} failed {when}: {value}. Mend it and run again.")
        return value

    def close(self) -> None:
        if self._process.returncode is None:
            kill_all(self._process.pid)
        self._process.wait()
        self._opened.close()
        self._connection.close()
