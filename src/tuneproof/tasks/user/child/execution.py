"""Keeps users' code from running a program or a text, unless its task says whether that is the model's output.

server.py uses it. Planning finds `eval` and the like in the user's own files. This finds the other ways: an alias, a
library, or a file that is written and then imported. It acts before anything is run, so it needs no sandbox.
"""

import mmap
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

STARTS = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"}
LAUNCHERS = {"multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver"}
"""Modules that start a new Python, without a guard or an event. Each is imported just before its first use."""
IMPORTERS = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"}
GO_BETWEENS = {
    *IMPORTERS,
    *("runpy", "subprocess", "os", "pty", "asyncio", "threading", "concurrent", "multiprocessing", "timeit", "code"),
    *("doctest", "pickle", "cProfile", "profile", "sympy", "numexpr"),
}
"""Modules that run what their caller gives them."""
PARSERS = ("math_verify.", "latex2sympy2_extended.", "trl.rewards.accuracy_rewards.")
"""math-verify is trusted, as in the built-in grader `math`. trl 1.20 starts a process to run it in."""
OWN_ARITHMETIC = "sympy.polys.monomials"
"""`solve` and `factor` have this module write functions, from nothing but the number of variables."""
INFORMANTS = {"git", "uname", "lscpu", "nproc", "sysctl", "ldconfig", "nvidia-smi"}
"""Libraries start these programs to learn their own version or the hardware."""
SHORTEST_LINE = 16
MESSAGE_BYTES = 400


class Executes(Exception):
    """The code tried to run something. The message says what and where."""


class ExecutionGuard:
    def __init__(self) -> None:
        self._started = time.time_ns()
        self._replies: list[str] | None = None
        self._compiled: Any = None
        # The code may catch the error, and may do so in a process that it has forked.
        self._finding = mmap.mmap(-1, MESSAGE_BYTES)
        sys.addaudithook(self._audit)

    @contextmanager
    def watching(self, request: dict[str, Any]) -> Iterator[None]:
        """Refuse execution from the first request on that holds something of the model's."""
        is_for_scores = isinstance(request.get("episodes"), list)  # A request for an environment's rows has a count.
        episodes = [*request["episodes"], *request.get("golds", ())] if is_for_scores else []
        written = [*(episode["turns"] for episode in episodes), request.get("details"), request.get("conversations")]
        if any(written):
            self._replies = list(_texts(written))
        try:
            yield
        finally:
            if self._finding[0]:
                raise Executes(self._finding[:].rstrip(b"\0").decode(errors="replace"))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "compile":
            self._compiled = arguments[0]
        is_a_start = event in STARTS or (event == "import" and arguments[0] in LAUNCHERS)
        if self._replies is not None and (event == "exec" or is_a_start):
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe().f_back)]
            code = arguments[0] if event == "exec" else None
            if frames and not self._is_harmless(code, str(arguments[0]), frames):
                caller = next((frame for frame in frames if _package(frame) not in GO_BETWEENS), frames[0])
                what = "runs a text as Python" if code else "starts a program"
                finding = f"{what} in {Path(caller.f_code.co_filename).name}, line {caller.f_lineno}"
                self._finding[:] = finding.encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES, b"\0")
                raise PermissionError("tuneproof runs nothing until the task sets `executes_output`")

    def _is_harmless(self, code: CodeType | None, program: str, frames: list[FrameType]) -> bool:
        """Judge the running of `code`, or with None the start of `program`. The innermost frame comes first."""
        if any(frame.f_code.co_name == "<module>" and _is_a_library(frame) for frame in frames):
            return True  # A library is being imported.
        if frames[0].f_globals.get("__name__") == OWN_ARITHMETIC:
            return True
        if code and _package(frames[0]) in IMPORTERS:
            file = Path(code.co_filename)
            return not file.is_file() or file.stat().st_ctime_ns < self._started
        caller = next((frame for frame in frames if _package(frame) not in GO_BETWEENS), None)
        if caller is None or not _is_a_library(caller):
            return False
        if _package(caller) in sys.stdlib_module_names or f"{caller.f_globals['__name__']}.".startswith(PARSERS):
            return True
        if code is None:
            return Path(program).name in INFORMANTS
        # Many libraries generate code for themselves.
        return caller is frames[0] and not self._holds_a_reply(self._compiled)

    def _holds_a_reply(self, source: Any) -> bool:
        text = (source.decode(errors="replace") if isinstance(source, bytes) else str(source)).strip()
        replies = self._replies or []
        lines = {line.strip() for reply in replies for line in reply.splitlines()}
        if any(len(line) >= SHORTEST_LINE and line in text for line in lines):
            return True
        return bool(text) and not text.isidentifier() and any(text in reply for reply in replies)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_a_library(frame: FrameType) -> bool:
    if _package(frame) in ("tuneproof", "__main__"):
        return False
    return _package(frame) in sys.stdlib_module_names or "-packages/" in str(frame.f_globals.get("__file__"))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
