"""Keeps the gold and the reward from the model's program, in each Python of a command in the sandbox.

task.json and reward.txt are links to descriptors that command.py hands to the command, so only a process that holds
those can open them. Python imports a module of this name when it starts. If that Python is to run the model's program,
it gives the descriptors up. If it is the verifier, it passes them to no program that it starts, and lets no code of the
model's that it imports open them or end the process as a pass.
"""

import ctypes
import json
import os
import runpy
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

VARIABLE = "TUNEPROOF_VERIFIER"
TASK, REWARD = "task.json", "reward.txt"
PR_SET_DUMPABLE, CLONE_NEWUSER = 4, 0x10000000


def descriptor_path(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


class Verifier:
    def __init__(self, descriptors: "dict[str, int]", answer_file: str) -> None:
        self._descriptors = {f"/scratch/{name}": descriptor for name, descriptor in descriptors.items()}
        self._answer_file = answer_file

    def start(self) -> None:
        """Tell from this Python's command line whose it is."""
        kind, first = sys.argv[0], len(sys.orig_argv) - len(sys.argv)
        program = sys.orig_argv[first].removeprefix("-m")
        if kind == "-c":
            with open(self._answer_file, encoding="utf-8") as file:
                answer = file.read().strip()
            is_models = bool(answer) and answer in program
        elif kind == "-m":
            is_models = os.path.isfile(f"{program}.py") and self._is_models(f"{program}.py")
        else:
            is_models = kind in ("", "-") or self._is_models(program)
        if is_models:
            self._give_up()
            ctypes.CDLL(None).unshare(CLONE_NEWUSER)  # From there, the descriptors of a parent shell are out of reach.
        elif kind == "-c":
            self._guard()
        else:
            flags = [flag for flag in sys.orig_argv[1:first] if flag != "-m"]
            os.execv(sys.executable, [sys.executable, *flags, __file__, kind, program, *sys.argv[1:]])

    def run(self, kind: str, program: str, *arguments: str) -> None:
        """Run the verifier's script or module as Python would, but see who ends it."""
        self._guard()
        sys.argv[:] = [program, *arguments]
        if sys.path[0] == os.path.dirname(__file__):
            sys.path[0] = os.getcwd() if kind == "-m" else os.path.dirname(os.path.realpath(program))
        try:
            if kind == "-m":
                runpy.run_module(program, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(program), run_name="__main__")
        except SystemExit as stop:
            if self._has_models(frame for frame, _ in traceback.walk_tb(stop.__traceback__)):
                sys.exit(1)
            raise
        finally:
            self._give_up()

    def _guard(self) -> None:
        del os.environ[VARIABLE]
        for descriptor in self._descriptors.values():
            os.set_inheritable(descriptor, False)
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # Others could open them under /proc.
        sys.addaudithook(self._audit)
        end = os._exit

        def checked_end(status: int) -> NoReturn:
            end(1 if self._is_called_by_the_model() else status)

        os._exit = sys.modules["posix"]._exit = checked_end  # type: ignore[attr-defined]

    def _give_up(self) -> None:
        os.environ.pop(VARIABLE, None)
        while self._descriptors:
            with suppress(OSError):
                os.close(self._descriptors.popitem()[1])

    def _audit(self, event: str, arguments: "tuple[Any, ...]") -> None:
        if event == "os.exec" and self._is_called_by_the_model():
            raise PermissionError("the model's program may not replace the verifier")
        if event not in ("open", "os.rename") or not self._descriptors:
            return
        name = arguments[event == "os.rename"]
        path = name if isinstance(name, int) else os.path.abspath(os.fsdecode(name))
        if not (path in self._descriptors or self._leads_to_a_descriptor(path)):
            return
        if self._is_called_by_the_model():
            raise PermissionError(f"the model's program may not open {name}")
        if path in self._descriptors and event == "os.rename":
            with open(arguments[0], "rb") as written:
                os.pwrite(self._descriptors[path], written.read(), 0)
        elif path in self._descriptors:  # The model's program may have put a file of its own there.
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(descriptor_path(self._descriptors[path]), path)

    def _leads_to_a_descriptor(self, path: "str | int") -> bool:
        with suppress(OSError, ValueError):
            return any(os.path.samestat(os.stat(path), os.fstat(held)) for held in self._descriptors.values())
        return False

    def _is_called_by_the_model(self) -> bool:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        return self._has_models(frames[:-1])  # The outermost is this file's, or the text after `-c`.

    def _has_models(self, frames: "Iterable[FrameType]") -> bool:
        return any(self._is_models(frame.f_code.co_filename) for frame in frames)

    def _is_models(self, file: str) -> bool:
        """All code is the model's that was not there before it wrote: a text, or a file that is not read-only."""
        if file.startswith("<"):
            return not file.startswith("<frozen ")
        path = os.path.abspath(file)
        is_read_only = os.path.exists(path) and os.statvfs(path).f_flag & os.ST_RDONLY
        return not is_read_only


if __name__ == "__main__":
    Verifier(**json.loads(os.environ[VARIABLE])).run(*sys.argv[1:])
elif __name__ == "sitecustomize" and VARIABLE in os.environ and sys.argv[0] != __file__:
    Verifier(**json.loads(os.environ[VARIABLE])).start()
