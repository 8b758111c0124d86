"""Says where a user's function, class or command is, and which Python runs it. Planning hands this to each stage."""

import json
import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from tuneproof.errors import InputError
from tuneproof.storage import Frozen, digest, file_digest

PYTHON_VARIABLE = "TUNEPROOF_USER_PYTHON"
COMMAND = "command:"
TOO_SLOW = "Mend it, or raise the task's `time_limit`."
Hiding = Literal["never", "from plain functions", "always"]
"""This says when reasoning is kept from a function. Format rewards written for trl or verl look for it."""


class Interpreter(NamedTuple):
    executable: str
    prefix: str
    base_prefix: str


def user_python() -> Interpreter:
    """Return the Python that started tuneproof. It has the user's packages, which a worker's own Python may lack."""
    if PYTHON_VARIABLE in os.environ:
        return Interpreter(*json.loads(os.environ[PYTHON_VARIABLE]))
    return Interpreter(sys.executable, sys.prefix, sys.base_prefix)


def handed_on() -> dict[str, str]:
    """Return the environment variable that tells `user_python` to a worker which runs in another Python."""
    return {PYTHON_VARIABLE: json.dumps(user_python())}


class UserCode(Frozen):
    name: str
    """This is the name of the function or class, or COMMAND followed by a command line."""
    main: Path | None
    """This is the Python file that defines it, or None for a command."""
    files: dict[str, Path]
    """These are the other files that the code needs, by their relative names."""
    sandboxed: bool = False
    """The code executes the model's output, so it runs in the sandbox."""
    hides_reasoning: Hiding = "never"
    is_interactive: bool = False
    """The code's task has tools or an environment."""
    outside: tuple[Path, ...] = ()
    """These are the files that a command names by their absolute paths."""
    answer_file: str | None = None

    def __str__(self) -> str:
        return f"{self.main}:{self.name}" if self.main else repr(self.name)

    def content(self) -> str:
        """Return the digest of the code and its files, for a recipe. The main file's name does not count."""
        main = file_digest(self.main) if self.main else [self.name, self.answer_file, *map(file_digest, self.outside)]
        return digest([main, {name: file_digest(path) for name, path in self.files.items()}])


class NotInstalled(InputError):
    """The code needs a package or a program that is not on this machine."""
