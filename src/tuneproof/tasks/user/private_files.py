"""Gives task.json and reward.txt to a command in the sandbox, for command.py, so that the model's program gets neither.

child/verifying/sitecustomize.py does the part inside the sandbox.
"""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.tasks.user.child.verifying import sitecustomize
from tuneproof.tasks.user.child.verifying.sitecustomize import REWARD, TASK, VARIABLE, descriptor_path
from tuneproof.tasks.user.code import ANSWER, UserCode
from tuneproof.tasks.user.sandbox import WORK, search_path

SEARCHED_BYTES = 2**22
FORGED = b"nan"


def offered_files(code: UserCode) -> list[str]:
    """Return which of the two files the command gets. One that is no Python gets only those that it mentions.

    Such a command hands them to all that it starts, so the model's program must be a Python, which gives them up.
    """
    if not code.sandboxed or _is_python(code):
        return [TASK, REWARD]
    texts = [code.name.encode(), *map(_start_of, [*code.digests, *code.package_files])]
    mentioned = [name for name in (TASK, REWARD) if any(name.encode() in text for text in texts)]
    if mentioned and not (code.answer_file or ANSWER).endswith(".py"):
        raise InputError(
            f"{code} uses {mentioned[0]}, which it cannot keep from the model's program. Make the command a Python "
            "script that starts that program with `subprocess`, or if that is Python, give `answer_file` a .py name."
        )
    return mentioned


def _is_python(code: UserCode) -> bool:
    first = code.words[0]
    if re.fullmatch(r"python[\d.]*", Path(first).name):
        return not {"-I", "-E", "-S"} & set(code.words[1:3])  # With these, it would not import our module.
    program = code.files.get(os.path.normpath(first)) or shutil.which(first, path=search_path())
    return bool(program and re.match(rb"#!.*python", _start_of(Path(program))))


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(SEARCHED_BYTES)


class PrivateFiles:
    """Two files without a name. The scratch folder has only links to their descriptors."""

    def __init__(self, code: UserCode, scratch: Path, task: str, offered: list[str]) -> None:
        self._scratch, self._answer_file = scratch, code.answer_file or ANSWER
        self._files = {name: tempfile.TemporaryFile(buffering=0) for name in offered}  # noqa: SIM115
        self.descriptors = [file.fileno() for file in self._files.values()]
        if TASK in offered:
            self._files[TASK].write(task.encode())
        for name, file in self._files.items():
            (scratch / name).unlink(missing_ok=True)
            if name == TASK or not _is_python(code):  # A Python makes the link when it writes the reward.
                (scratch / name).symlink_to(descriptor_path(file.fileno()))

    def added_to(self, variables: dict[str, str]) -> dict[str, str]:
        descriptors = {name: file.fileno() for name, file in self._files.items()}
        settings = json.dumps({"descriptors": descriptors, "answer_file": f"{WORK}/{self._answer_file}"})
        path = os.pathsep.join([str(Path(sitecustomize.__file__).parent), variables["PYTHONPATH"]])
        return variables | {VARIABLE: settings, "PYTHONPATH": path}

    def reward(self) -> bytes | None:
        """Return what the command wrote as its reward, if anything, or FORGED if another file stands for either."""
        written = os.pread(self._files[REWARD].fileno(), 100, 0) if REWARD in self._files else b""
        is_forged = (TASK in self._files and self._is_replaced(TASK)) or (not written and self._is_replaced(REWARD))
        return FORGED if is_forged else written or None

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _is_replaced(self, name: str) -> bool:
        path = self._scratch / name
        if path.is_symlink():
            return name not in self._files or str(path.readlink()) != descriptor_path(self._files[name].fileno())
        return path.exists()
