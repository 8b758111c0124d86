"""Says where a user's function, class or command is, and which Python runs it. Planning hands this to each stage."""

import hashlib
import json
import os
import re
import shlex
import sys
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, JsonValue

from tuneproof.errors import InputError
from tuneproof.storage import Frozen, added_later, digest, file_digest, text_digest
from tuneproof.tasks.user.child.reward_input import RewardInput
from tuneproof.tasks.user.ledger import Ledger

PYTHON_VARIABLE = "TUNEPROOF_USER_PYTHON"
COMMAND = "command:"
ANSWER = "answer.txt"
TOO_SLOW = "Mend it, or raise the task's `time_limit`."
DECIDE = (
    "If it executes the model's output, set `executes_output = true`, which runs it in a container. "
    "If it never does, set `executes_output = false`."
)
SHORTEST_SECRET = 6
Hiding = Literal["never", "from plain functions", "always"]
"""When reasoning is kept from a function. Format rewards written for trl or verl look for it."""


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


def code_digest(path: Path) -> str:
    return text_digest(path) if path.suffix == ".py" else file_digest(path)


def variable_digest(name: str) -> str:
    return _slow_digest(name, os.environ[name]) if name in os.environ else "unset"


@cache
def _slow_digest(name: str, value: str) -> str:
    """Recipes are published and the value may be a secret, so each guess at it is made to cost time and 32 MiB."""
    salt = f"tuneproof variable {name}".encode()
    return hashlib.scrypt(os.fsencode(value), salt=salt, n=2**15, r=8, p=1, maxmem=2**26, dklen=32).hex()


class Packaged(Frozen):
    """How to load an environment that was written for OpenEnv or verifiers. See child/adapters/."""

    library: str
    module: str
    class_name: str
    options: dict[str, JsonValue]
    reward_range: tuple[float, float] | None
    splits_reasoning: bool
    folder: Path
    """The pipeline's folder, where the package may lie and where relative paths in `options` start."""
    root: Path
    """The package was found in this folder."""


class UserCode(Frozen):
    name: str
    """The name of the function or class, or COMMAND followed by a command line."""
    main: Path | None
    """The Python file that defines it, or None for a command."""
    files: dict[str, Path]
    """The other files that the code needs, by their relative names."""
    sandboxed: bool = False
    """The code executes the model's output, so it runs in the sandbox."""
    may_execute: bool = True
    """False until the task says whether the code executes the model's output. It may then run no program or text."""
    ledger: Ledger | None = None
    """Where the files that the code opens are entered."""
    hides_reasoning: Hiding = "never"
    is_interactive: bool = False
    """The code's task has tools or an environment."""
    reward_input: RewardInput | None = None
    """A function written for trl gets completions in this form. Without one, it is tried on its first batch."""
    outside: tuple[Path, ...] = ()
    """The files that a command names by their absolute paths."""
    answer_file: str | None = None
    packaged: Packaged | None = added_later(None)
    digests: dict[Path, str] = Field(default_factory=dict)
    """Planning found these digests of all the files above."""
    packages: dict[str, str] = Field(default_factory=dict)
    package_files: dict[Path, str] = Field(default_factory=dict)
    variables: dict[str, str] = Field(default_factory=dict)
    """The environment variables that the code depends on, each with its `variable_digest`."""

    @property
    def words(self) -> list[str]:
        """A command's program and its arguments. A function has none."""
        return [] if self.main else shlex.split(self.name.removeprefix(COMMAND))

    def __str__(self) -> str:
        """Name the code in a message. Messages are logged, so arguments that could hold a key are left out."""
        if self.packaged:
            return self.name
        shown = [*self.words[:1], *(word for word in self.words[1:] if word in self.files)]
        return f"{self.main}:{self.name}" if self.main else f"the command {' '.join(shown)!r}"

    def without_secrets(self, text: str) -> str:
        """Remove the variables' values and a command's arguments from what the code said, but for short ones."""
        arguments = [word for word in self.words[1:] if word not in self.files]
        secrets = {part for word in arguments for part in (word, *re.split(r"[\s=]", word))}
        secrets |= {os.environ.get(name, "") for name in self.variables}
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "...").replace(repr(secret)[1:-1], "...")
        return text

    def content(self) -> str:
        """Return the digest of the code and its files, for a recipe. The main file's name does not count."""
        found = self.digests
        command = [self.name, self.answer_file, *(found[path] for path in self.outside)]
        main: object = found[self.main] if self.main else command
        if self.packaged:
            main = [main, self.packaged.model_dump(mode="json", exclude={"folder", "root"})]
        return digest([main, {name: found[path] for name, path in self.files.items()}])


class NotInstalled(InputError):
    """The code needs a package or a program that is not on this machine."""
