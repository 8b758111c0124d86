"""How everything is stored: frozen models, canonical JSON, digests and atomic writes. Every layer uses this."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field


class Frozen(BaseModel):
    # Non-finite numbers are evidence, so they must survive a trip through JSON.
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", defer_build=True)

    def plain(self) -> dict[str, Any]:
        return json.loads(self.model_dump_json())

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. Unlike `model_copy`, refuse a wrong name or a wrong value."""
        return type(self)(**{name: self.__dict__[name] for name in self.model_fields_set} | changes)

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())


def added_later(default: Any) -> Any:
    """Declare a new field of a stored model, whose `default` means "as before".

    While it has that value it is not written, so it changes no fingerprint and no stored file.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


def digest(value: Any) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file that another program wrote, or an empty one if it is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def text_digest(path: Path) -> str:
    """Return the digest of a text file as if its lines ended in LF, so that a checkout with CRLF counts the same."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def file_digests(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Return the digest of each file, by its name within `folder`."""
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in sorted(paths) if path.is_file()}


def files_under(path: Path, is_skipped: Callable[[str], bool], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at or under `path`, through links, but never round a loop. `is_skipped` judges each name."""
    if path.is_file():
        yield path
    elif path.is_dir() and not any(folder.is_relative_to(path.resolve()) for folder in above):
        for entry in sorted(path.iterdir()):
            if not is_skipped(entry.name):
                yield from files_under(entry, is_skipped, (*above, path.resolve()))


def altered_files(folder: Path, digests: dict[str, str]) -> list[str]:
    """Return the names in `digests` whose files are missing or hold other bytes now."""
    found = file_digests(folder, (folder / name for name in digests))
    return [name for name, expected in digests.items() if found.get(name) != expected]


CHECKPOINTS = "checkpoints"
"""The folder of what a stage needs only until it has its receipt."""


def newest_first(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder, as transformers and verl name them."""
    found = (re.fullmatch(r"(?:checkpoint-|global_step_)(\d+)", path.name) for path in folder.glob("*"))
    return [folder / match[0] for match in sorted(filter(None, found), key=lambda match: -int(match[1]))]


def flush_to_disk(paths: Iterable[Path]) -> None:
    """Call this before writing the file that vouches for `paths`, or a power cut could keep it and lose them."""
    for path in paths:
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part. An unchanged file is left alone."""
    data = text.encode()
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        flush_to_disk([temporary])
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
