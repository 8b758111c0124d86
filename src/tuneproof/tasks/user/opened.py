"""Follows the files that users' code opens outside the sandbox, and enters them in its `Ledger`.

child/opening/sitecustomize.py reports those that Python opens. In the sandbox there are only fingerprinted files.
"""

import ast
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.shipped import PACKAGE
from tuneproof.tasks.user.child.opening import sitecustomize
from tuneproof.tasks.user.child.opening.sitecustomize import LISTS, MAY_READ, READS, REPORT_VARIABLE, WRITES, stamp
from tuneproof.tasks.user.code import UserCode, user_python
from tuneproof.tasks.user.ledger import OUTPUT, Ledger, content_of

SYSTEM = ("/proc", "/sys", "/dev", "/run", "/etc", "/usr", "/lib", "/lib64", "/bin", "/nix/store")
INSTALLED = {"site-packages", "dist-packages"}
LARGEST_SCRIPT_BYTES = 2**20
Stamp = list[int] | None


class OpenedFiles:
    """Start the code with `variables`, and call `check` before each result is used."""

    def __init__(self, codes: Iterable[UserCode]) -> None:
        self._watches = [_Watch(code, code.ledger) for code in codes if code.ledger]
        self._report = tempfile.NamedTemporaryFile(prefix=".tuneproof-")  # noqa: SIM115
        self._unread = b""

    @property
    def variables(self) -> dict[str, str]:
        if not self._watches:
            return {}
        path = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
        return {REPORT_VARIABLE: self._report.name, "PYTHONPATH": os.pathsep.join(filter(None, path))}

    def check(self) -> None:
        *lines, self._unread = (self._unread + self._report.read()).split(b"\n")
        uses = [json.loads(line) for line in dict.fromkeys(lines)]
        for watch in self._watches:
            for use, name, found in sorted(uses, key=lambda line: line[0] != WRITES):
                watch.add(use, name, found)
            watch.check()

    def close(self) -> None:
        self._report.close()


class _Watch:
    def __init__(self, code: UserCode, ledger: Ledger) -> None:
        self._code, self._ledger = code, ledger
        # A database that `files` names is followed too, because its last changes may lie in a file beside it.
        planned = [*code.package_files, *(path for path in code.digests if path.suffix == ".py")]
        self._fingerprinted = {Path(os.path.normpath(path)) for path in planned}
        self._outputs: set[Path] = set()
        self._read: dict[Path, Stamp] = {}
        self._maybe_read = {path: stamp(str(path)) for path in _named_files(code, ledger) if self._counts(path)}
        """Compiled code and other programs open files unseen, so a file that the source names may be an input."""

    def add(self, use: str, name: str, found: Stamp) -> None:
        path = Path(name)
        if path.parent.name == "__pycache__":  # A module whose bytecode is cached is never opened itself.
            with suppress(ValueError):
                path = Path(source_from_cache(name))
            use, found = READS, stamp(str(path))
        if path in self._outputs or not self._counts(path):
            return
        if use == WRITES:
            for output in (path, path.parent):
                self._outputs.add(output)
                if output.exists() or self._ledger.entered(output):
                    self._ledger.enter(output, OUTPUT)
        elif use == MAY_READ:
            self._maybe_read.setdefault(path, found)
        elif use == LISTS and not self._ledger.project.is_relative_to(path):  # That one holds the results too.
            self._enter(path)
        elif use == READS and not path.is_dir():
            self._read.setdefault(path, found)
            self._check_unchanged(path)
            self._enter(path)

    def check(self) -> None:
        for path in self._read:
            self._check_unchanged(path)
        for path, found in list(self._maybe_read.items()):
            if stamp(str(path)) != found:  # Then it is most likely another program's output.
                del self._maybe_read[path]
                self._ledger.withdraw(path)
            elif self._ledger.folder.is_dir() and not self._ledger.entered(path, is_certain=False):
                self._ledger.enter(path, content_of(path), is_certain=False)

    def _enter(self, path: Path) -> None:
        entered = self._ledger.entered(path)
        if entered is None and self._ledger.folder.is_dir():
            self._ledger.enter(path, content_of(path))
        elif entered not in (None, OUTPUT) and entered != content_of(path):
            raise InputError(f"{path} changed after this run was planned. Run the same command again.")

    def _check_unchanged(self, path: Path) -> None:
        if stamp(str(path)) == self._read[path] or path in self._outputs or self._ledger.entered(path) == OUTPUT:
            return
        raise InputError(
            f"{path} changed while {self._code} was using it. If you changed it, run the same command again. If the "
            "code did, make it open the file read-only or work on a copy, or keep a cache in a hidden folder."
        )

    def _counts(self, path: Path) -> bool:
        """Leave out what is fingerprinted anyway, the system, and hidden files, which hold caches and keys."""
        if path in self._fingerprinted or INSTALLED & set(path.parts):
            return False
        project, python = self._ledger.project, user_python()
        foreign = [str(PACKAGE), *(f"{prefix}/lib" for prefix in (python.prefix, python.base_prefix)), *SYSTEM]
        if any(path.is_relative_to(folder) and not _is_within(path, project, folder) for folder in foreign):
            return False
        if path.parent.name == "refs" and path.parent.parent.name.startswith(("models--", "datasets--")):
            return True  # It says which revision the Hugging Face cache gives.
        return not any(part.startswith(".") for part in Path(os.path.relpath(path, project)).parts if part != "..")


def _is_within(path: Path, project: Path, folder: str) -> bool:
    """Tell whether the file is the project's, though that lies in `folder`, as /usr/src/app does in /usr."""
    return project.is_relative_to(folder) and path.is_relative_to(project)


def _named_files(code: UserCode, ledger: Ledger) -> Iterator[Path]:
    """Yield the files that the strings of the code's Python name, and the absolute paths in a command's scripts."""
    for file in filter(None, (code.main, *code.files.values(), *code.outside)):
        names: set[str] = set()
        with suppress(OSError, SyntaxError, ValueError):
            if file.suffix == ".py":
                nodes = ast.walk(ast.parse(file.read_bytes()))
                names = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
            elif not code.main and file.stat().st_size < LARGEST_SCRIPT_BYTES:
                names = set(re.findall(r"/[^\s\"'<>|;&()]+", f"{code.name} {file.read_text(encoding='utf-8')}"))
        paths = {os.path.normpath(folder / name) for folder in (file.parent, ledger.project) for name in names}
        yield from map(Path, filter(os.path.isfile, paths))
