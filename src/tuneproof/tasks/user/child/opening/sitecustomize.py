"""Reports the files that users' code opens, to `OpenedFiles` in opened.py.

Python imports a module of this name when it starts, so it also runs in a command, and in a Python that the code starts.
That may be any Python, so this imports nothing of tuneproof. Each line of the report is [use, path, stamp].
"""

import contextlib
import importlib
import json
import os
import sys
from typing import Any
from urllib.parse import unquote, urlsplit

REPORT_VARIABLE = "TUNEPROOF_OPENED"
READS, MAY_READ, LISTS, WRITES = "reads", "may read", "lists", "writes"
WRITING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL


def stamp(path: str) -> "list[int] | None":
    """Return what any write to the file alters. An empty file counts as none, because SQLite makes one to read it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns] if status.st_size else None


class Reporter:
    def __init__(self, report: str) -> None:
        self._report = report
        self._seen = {(WRITES, report)}
        self._temporary: set[str] = set()

    def __call__(self, event: str, arguments: "tuple[Any, ...]") -> None:
        if event == "open":
            flags = arguments[2]
            self._tell(WRITES if flags & WRITING else MAY_READ if flags & os.O_RDWR else READS, arguments[0])
        elif event == "sqlite3.connect":
            name = os.fsdecode(arguments[0])
            self._tell(READS, unquote(urlsplit(name).path) if name.startswith("file:") else name)
        elif event in ("os.rename", "os.remove") and arguments[-1] == -1:  # Else the name is within another folder.
            self._tell(WRITES, arguments[event == "os.rename"])
        elif event in ("os.listdir", "os.scandir") and "importlib" not in sys._getframe(1).f_code.co_filename:
            self._tell(LISTS, arguments[0])
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._temporary.add(os.fsdecode(arguments[0]))

    def _tell(self, use: str, name: Any) -> None:
        if not name or isinstance(name, int) or name == ":memory:":
            return
        with contextlib.suppress(OSError, TypeError, ValueError):  # The call itself will say what is wrong.
            path = os.path.abspath(os.fsdecode(name))
            if (use, path) not in self._seen and not self._is_temporary(path):
                self._seen.add((use, path))
                report = os.open(self._report, os.O_WRONLY | os.O_APPEND)
                os.write(report, json.dumps([use, path, stamp(path)]).encode() + b"\n")
                os.close(report)

    def _is_temporary(self, path: str) -> bool:
        parent = os.path.dirname(path)
        return path in self._temporary or (parent != path and self._is_temporary(parent))


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if REPORT_VARIABLE in os.environ:
        sys.addaudithook(Reporter(os.environ[REPORT_VARIABLE]))
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # The user's or the system's own, which this one hides.
    except ImportError:
        sys.modules[__name__] = this
