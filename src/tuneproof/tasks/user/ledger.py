"""Remembers which files a piece of users' code has opened, as a compiler's dependency file does.

Planning cannot know them, so workers enter each one before they use a result. All stages with one code fingerprint have
thus read the same content, and once a file differs, planning moves on to another fingerprint with a ledger of its own.
"""

import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from tuneproof.storage import Frozen, digest, file_digest, write_atomically
from tuneproof.tasks.user.child.opening.sitecustomize import stamp

LEDGERS = ".opened"
"""The folder among the stages that holds the ledgers."""
OUTPUT = "output"
"""Stands in place of a digest for a file that the code writes, such as its log or its cache."""
SIDE_FILES = ("__pycache__", "-journal", "-wal", "-shm")


class Ledger(Frozen):
    folder: Path
    """Holds a file for each entry, so that workers need no lock. A worker makes it, and until then nothing is kept."""
    project: Path
    """Files below this folder go by relative names, so that a moved project keeps its results."""

    def changed(self) -> dict[str, str]:
        """Return the present digest of each entered file that has changed."""
        entries = [entry for file in sorted(self.folder.glob("[!.]*")) if (entry := _read(file))]
        outputs = {name for name, content in entries if content == OUTPUT}
        found = [(name, content, content_of(self.project / name)) for name, content in entries if name not in outputs]
        return {name: now for name, content, now in found if now != content}

    def entered(self, path: Path, is_certain: bool = True) -> str | None:
        entry = _read(self._entry(path, is_certain))
        return entry[1] if entry else None

    def enter(self, path: Path, content: str, is_certain: bool = True) -> None:
        """Enter a file. Unless it `is_certain` that the code reads the file, `withdraw` can take that back."""
        if self.folder.is_dir():
            write_atomically(self._entry(path, is_certain), json.dumps([self._name(path), content]))

    def withdraw(self, path: Path) -> None:
        self._entry(path, is_certain=False).unlink(missing_ok=True)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.project) if path.is_relative_to(self.project) else path)

    def _entry(self, path: Path, is_certain: bool) -> Path:
        return self.folder / (digest(self._name(path))[:32] + ("" if is_certain else "-maybe"))


def current_ledger(root: Path, project: Path, fingerprint: str) -> tuple[Ledger, dict[str, str]]:
    """Return the ledger that agrees with today's files, and what the recipe must hold of the changes that led to it."""
    changes: dict[str, str] = {}
    while True:
        ledger = Ledger(folder=root / LEDGERS / fingerprint[:32], project=project)
        changed = ledger.changed()
        if not changed:
            return ledger, changes
        fingerprint = digest([fingerprint, changed])
        changes |= {Path(name).name: fingerprint for name in changed}  # Recipes are published, so they hold no path.


def content_of(path: Path) -> str:
    """Return the digest of a folder's names, or of a file with the log in which SQLite may keep its last changes."""
    with suppress(OSError):
        if path.is_dir():
            names = (entry.name for entry in path.iterdir())
            return digest(sorted(name for name in names if not name.startswith(".") and not name.endswith(SIDE_FILES)))
        stamps = {file: stamp(file) for file in (str(path), f"{path}-wal") if os.path.isfile(file)}  # noqa: PTH113
        return digest([_digest_at(file, tuple(found)) for file, found in stamps.items() if found])
    return "unreadable"


@cache
def _digest_at(file: str, stamp: tuple[int, ...]) -> str:
    return file_digest(Path(file))


def _read(file: Path) -> tuple[str, str] | None:
    try:
        name, content = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):  # What it vouched for is unknown, so it counts as a change.
        return file.name, "damaged"
    return name, content
