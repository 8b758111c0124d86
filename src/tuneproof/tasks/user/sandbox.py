"""Wraps users' code that executes model output in bubblewrap, with no network, no home and no other variables."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tuneproof.shipped import PACKAGE
from tuneproof.tasks.user.code import NotInstalled, UserCode, user_python

WORK = "/scratch"
MEMORY_KIB, FILE_BLOCKS = 8 * 2**20, 2**21
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/etc/alternatives", "/etc/ld.so.cache")


def search_path() -> str:
    """Return the PATH for a user's command, on which `python` is the one that has the project's packages."""
    return os.pathsep.join([str(Path(user_python().executable).parent), os.environ.get("PATH", os.defpath)])


def sandbox_variables(codes: Iterable[UserCode] = ()) -> dict[str, str]:
    """Return the variables to start a `sandboxed` command with. On its command line, anyone could read the values."""
    named = {name: os.environ[name] for code in codes for name in code.variables if name in os.environ}
    return {"LANG": "C.UTF-8"} | named | {"PATH": search_path(), "PYTHONPATH": str(PACKAGE.parent), "HOME": WORK}


def sandboxed(
    command: list[str], readable: Iterable[Path] = (), scratch: Path | None = None, fixed: Iterable[str] = ()
) -> list[str]:
    """Wrap `command` to see the system's programs, the user's Python and `readable`, and write `scratch` and /tmp.

    The files in `scratch` that `fixed` names are read-only.
    """
    require_sandbox()
    return _wrapped(command, readable, scratch, fixed)


def _wrapped(
    command: list[str], readable: Iterable[Path], scratch: Path | None, fixed: Iterable[str] = ()
) -> list[str]:
    words = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    words += ["--remount-ro", "/proc"]  # Root may write to parts of it without any capability.
    python = user_python()
    for path in map(str, [*SYSTEM, python.base_prefix, python.prefix, PACKAGE, *readable]):
        words += ["--ro-bind-try", path, path]
    words += ["--bind", str(scratch), WORK] if scratch else ["--tmpfs", WORK]
    for name in fixed:
        words += ["--ro-bind", f"{scratch}/{name}", f"{WORK}/{name}"]
    limits = f'ulimit -v {MEMORY_KIB}; ulimit -f {FILE_BLOCKS}; exec "$@"'
    return [*words, "--chdir", WORK, "--remount-ro", "/", "--", "/bin/sh", "-c", limits, "sh", *command]


@cache
def require_sandbox() -> None:
    """Try the sandbox once with a harmless command, so that one which cannot start is never taken for wrong answers."""
    need = "`executes_output` runs the task's code in a bubblewrap container"
    if not shutil.which("bwrap"):
        raise NotInstalled(f"{need}, and `bwrap` is not installed. Install the package bubblewrap.")
    command = _wrapped([user_python().executable, "-c", ""], (), None)
    started = subprocess.run(command, env=sandbox_variables(), capture_output=True, text=True)
    if started.returncode:
        raise NotInstalled(f"{need}, which does not start here ({started.stderr.strip()}). Allow user namespaces.")
