"""Where a user's function, class or command is on this machine, and how it may be run."""

import json
import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from tuneproof.errors import InputError
from tuneproof.storage import Frozen, digest, file_digest

VARIABLE = "TUNEPROOF_USER_PYTHON"


class Interpreter(NamedTuple):
    executable: str
    prefix: str
    base_prefix: str


def own() -> Interpreter:
    if VARIABLE in os.environ:
        return Interpreter(*json.loads(os.environ[VARIABLE]))
    return Interpreter(sys.executable, sys.prefix, sys.base_prefix)


def handed_on() -> dict[str, str]:
    """For a worker that runs in another environment."""
    return {VARIABLE: json.dumps(own())}


COMMAND = "command:"
Hiding = Literal["never", "from plain functions", "always"]
"""Format rewards that were written for trl or verl look for the reasoning."""


class UserCode(Frozen):
    name: str
    """The function or class, or COMMAND and a command line."""
    main: Path | None
    """The Python file; None for a command."""
    files: dict[str, Path]
    """The other files that it needs, by their relative names."""
    sandboxed: bool = False
    """It executes the model's output."""
    hides_reasoning: Hiding = "never"
    is_interactive: bool = False
    """Its task has tools or an environment."""
    outside: tuple[Path, ...] = ()
    """Files that a command names by their absolute paths."""
    answer_file: str | None = None

    def __str__(self) -> str:
        return f"{self.main}:{self.name}" if self.main else repr(self.name)

    def content(self) -> str:
        """The main file's own name does not count."""
        own = file_digest(self.main) if self.main else [self.name, self.answer_file, *map(file_digest, self.outside)]
        return digest([own, {name: file_digest(path) for name, path in self.files.items()}])


class NotInstalled(InputError):
    """The code needs a package or a program that is not on this machine."""
