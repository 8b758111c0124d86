"""Finds each stage's folder, and its lock, under a results folder."""

import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock

from tuneproof.stages.receipts import PREFIX, Label
from tuneproof.storage import write_atomically

STAGES = "stages"
VERDICTS = ".verdicts"
"""This folder among the stages holds the judges' cached verdicts."""
SALT = ".salt"


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "_", text).strip("_.")[:40] or "_"


def stage_lock(folder: Path) -> BaseFileLock:
    """Return the stage's lock. It lies beside the folder and not in it, so that it also guards the removal."""
    return FileLock(folder.parent / ".locks" / folder.name[-PREFIX:], fallback_to_soft=False)


def link_to_twin(folder: Path) -> None:
    """Two commands that were planned at once can have two names for one recipe. The later name becomes a link."""
    if not folder.exists():
        folder.unlink(missing_ok=True)
        if twins := [path for path in folder.parent.glob(f"*-{folder.name[-PREFIX:]}") if not path.is_symlink()]:
            folder.symlink_to(twins[0].name)


class Store:
    """Stages are found by fingerprint alone, so pipelines share them and renaming a run retrains nothing."""

    def __init__(self, results: Path) -> None:
        self.root = results / STAGES
        self._folders = {folder.name[-PREFIX:]: folder for folder in self}

    def __iter__(self) -> Iterator[Path]:
        pattern = re.compile(rf"(data|train|prove|eval|choose|race|teach|gate|trial)-.*-[0-9a-f]{{{PREFIX}}}")
        named = (path for path in sorted(self.root.glob("*")) if pattern.fullmatch(path.name))
        return (path for path in named if path.is_dir() and not path.is_symlink())

    def salt(self) -> str:
        """Return these stages' random text, made at the first need. A digest that takes it in confirms no guess."""
        file = self.root / SALT / "salt"
        if not file.exists():
            with FileLock(file.with_suffix(".lock"), fallback_to_soft=False):
                write_atomically(file.with_name(".gitignore"), "*\n")
                if not file.exists():
                    write_atomically(file, secrets.token_hex())
        return file.read_text()

    def find(self, fingerprint: str | None) -> Path | None:
        return self._folders.get(fingerprint[:PREFIX]) if fingerprint else None

    def place(self, kind: str, label: Label, fingerprint: str) -> Path:
        """Return the stage's folder: the one that it has, or else a new one with a readable name."""
        seed = [] if label.seed is None else [f"s{label.seed}"]
        name = "-".join([kind, slug(label.task), slug(label.run or label.split or ""), *seed, fingerprint[:PREFIX]])
        return self._folders.setdefault(fingerprint[:PREFIX], self.root / name)
