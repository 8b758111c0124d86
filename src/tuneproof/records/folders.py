"""Gives each pipeline file a folder of results to itself, so that none replaces another's table.

Planning asks for the folder's name, and publishing notes whose it is. That note holds a path, so it stays among the
stages, which are not committed. Where there is none, as in a fresh clone, the manifest's names tell whose it is.
"""

import json
import os
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from tuneproof.data.formats.text import read_text
from tuneproof.errors import InputError
from tuneproof.records.files import read_manifest
from tuneproof.stages.store import STAGES
from tuneproof.storage import write_atomically

OWNERS = Path(STAGES, ".pipelines")


def folder_name(file: Path, results: Path) -> str:
    """Return the name of the pipeline's folder: its `name`, or else that of the folder that the file lies in.

    If a file beside it has taken that default, the name of this file is added: `project-ablation`.
    """
    file = file.resolve()
    name, *spare = _possible_names(file)
    owner = _other_owner(file, results, name)
    is_taken_by_a_sibling = owner is not None and owner.parent == file.parent
    if spare and (is_taken_by_a_sibling or _has_spare_folder(file, results)):
        name, owner = spare[0], _other_owner(file, results, spare[0])
    if owner:
        raise _taken(file, results / name, owner)
    return name


def claim_folder(file: Path, folder: Path) -> None:
    """Note that the folder is this pipeline's, unless another has taken it since this one was planned."""
    if owner := _other_owner(file, folder.parent, folder.name):
        raise _taken(file, folder, owner)
    # The path is relative, so that it stays true when a checkout is moved or copied with its results.
    write_atomically(folder.parent / OWNERS / folder.name, json.dumps(os.path.relpath(file, folder.parent)))


def _taken(file: Path, folder: Path, owner: Path) -> InputError:
    return InputError(
        f"{file}: name: {owner} goes by the same name, so one would replace the other's table in {folder}. "
        "Set another `name` in one of them."
    )


def _other_owner(file: Path, results: Path, name: str) -> Path | None:
    """Return the other pipeline file that has this folder, or one that a file system without case would take for it."""
    folders = [folder for folder in results.glob("*") if _folded(folder.name) == _folded(name)]
    for folder in [folder for folder in folders if folder.name == name] or folders:
        try:
            manifest = read_manifest(folder)
        except (InputError, OSError):
            continue
        if owner := noted_owner(folder):
            return None if owner == file else owner
        listed = {("tasks", task) for task in manifest.weights}
        listed |= {("runs", str(entry.label.run)) for entry in manifest.entries if entry.train}
        # A sibling that fits the manifest just as well counts as its owner, because a wrong guess would lose a table.
        for sibling in _siblings_named(file, folder.name):
            fits = _tables(sibling) & listed and len(_tables(sibling) ^ listed) <= len(_tables(file) ^ listed)
            if fits and not _has_spare_folder(sibling, results):
                return sibling
    return None


def noted_owner(folder: Path) -> Path | None:
    """Return the file that last published here, unless it has been moved, removed or given another name."""
    try:
        file = (folder.parent / json.loads((folder.parent / OWNERS / folder.name).read_bytes())).resolve()
    except (OSError, ValueError, TypeError):
        return None
    is_unreadable = not _document(file)  # Then it is being edited, and nothing says that its name has changed.
    return file if file.is_file() and (is_unreadable or folder.name in _possible_names(file)) else None


def _has_spare_folder(file: Path, results: Path) -> bool:
    """Tell whether the file has published under its longer name. It keeps that, even once the shorter one is free."""
    name, *spare = _possible_names(file)
    if not (spare and (results / spare[0]).is_dir()):
        return False
    owner = noted_owner(results / spare[0])
    return owner == file if owner else bool(_siblings_named(file, name))


def _siblings_named(file: Path, name: str) -> list[Path]:
    siblings = {path.resolve() for path in file.parent.glob("*.toml")} - {file}
    return [sibling for sibling in sorted(siblings) if _tables(sibling) and _possible_names(sibling)[0] == name]


def _possible_names(file: Path) -> list[str]:
    name = _document(file).get("name")
    return [name] if isinstance(name, str) else [file.parent.name, f"{file.parent.name}-{file.stem}"]


def _tables(file: Path) -> set[tuple[str, str]]:
    """Return the names of a file's tasks and runs."""
    document = _document(file)
    return {(key, name) for key in ("tasks", "runs") if isinstance(document.get(key), dict) for name in document[key]}


def _document(file: Path) -> dict[str, Any]:
    """Return what a file holds, or nothing if it is no TOML. Loading a pipeline reports its mistakes."""
    try:
        return tomllib.loads(read_text(file)) if file.is_file() else {}  # A pipe can be read only once.
    except (InputError, OSError, ValueError, RecursionError):
        return {}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
