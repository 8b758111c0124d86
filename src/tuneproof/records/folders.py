"""Gives each pipeline file a folder of results to itself, so that none replaces another's table.

Planning asks for the folder's name, and publishing claims it. The manifest stores its owner, as a path from the results
folder. A note among the stages, which are not committed, has the same path, also where that must not be published.
"""

import json
import os
import tomllib
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuneproof.data.formats.text import read_text
from tuneproof.data.notes import read_note
from tuneproof.errors import InputError
from tuneproof.records.files import MANIFEST, read_manifest
from tuneproof.stages.store import STAGES
from tuneproof.storage import read_object, write_atomically

OWNERS = Path(STAGES, ".pipelines")


def folder_name(file: Path, results: Path) -> str:
    """Return the name of the pipeline's folder: its `name`, or else that of the folder that the file lies in.

    If a file beside it has taken that default, the name of this file is added: `project-ablation`.
    """
    file = file.resolve()
    name, *spare = _possible_names(file)
    if spare and _needs_its_spare_name(file, results):
        name = spare[0]
    _require_free(file, results, name)
    return name


def records_folder(file: Path, results: Path, name: str) -> Path:
    """Return where the pipeline's records are. Until it has published under a new default name, that is the old."""
    is_new = not (results / name).exists() and "name" not in _document(file)
    return next(iter(_folders_of(file.resolve(), results) if is_new else ()), results / name)


def claim_folder(file: Path, folder: Path, stages: Collection[str]) -> str | None:
    """Make the folder this pipeline's, and return the owner for its manifest. `stages` has the plan's fingerprints.

    If the pipeline has been moved or renamed, its old folder becomes this one.
    """
    results = folder.parent
    _require_free(file, results, folder.name)  # Another may have taken it since this one was planned.
    if not folder.exists():
        left_behind = (old for old in _folders(results) if _is_left_behind(old, file, stages))
        own = records_folder(file, results, folder.name)
        if old := own if own != folder else next(left_behind, None):
            old.rename(folder)
            (results / OWNERS / old.name).unlink(missing_ok=True)
    # The path is relative, so that it stays true when a checkout is moved or copied with its results.
    path = Path(os.path.relpath(file, results)).as_posix()
    write_atomically(results / OWNERS / folder.name, json.dumps(path))
    # From outside the project, the path would tell of the machine's folders, such as the user's home.
    common = Path(os.path.commonpath([file, results]))
    is_in_one_project = common in (results, results.parent) or any(
        (above / ".git").exists() for above in (common, *common.parents)
    )
    return path if is_in_one_project and common not in Path.home().parents else None


def noted_owner(folder: Path) -> Path | None:
    """Return the file that last published here, unless it has been moved, removed or given another name."""
    if not ((file := _stored_owner(folder)) and file.is_file()):
        return None
    is_unreadable = not _document(file)  # Then it is being edited, and nothing says that its name has changed.
    return file if is_unreadable or folder.name in _possible_names(file) else None


def is_abandoned(folder: Path) -> bool:
    """Tell whether the file that published here is gone, or goes by another name now."""
    return bool(_stored_owner(folder.resolve())) and not noted_owner(folder.resolve())


def _stored_owner(folder: Path) -> Path | None:
    path = read_object(folder / MANIFEST).get("owner") or read_note(folder.parent / OWNERS / folder.name)
    with suppress(OSError, ValueError):  # It is no possible path.
        return (folder.parent / path).resolve() if isinstance(path, str) else None
    return None


def _folders(results: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in results.glob(f"*/{MANIFEST}"))


def _folders_of(file: Path, results: Path) -> list[Path]:
    return [folder for folder in _folders(results) if _stored_owner(folder) == file]


def _is_left_behind(folder: Path, file: Path, stages: Collection[str]) -> bool:
    """Tell whether nobody writes to the folder any more, and this plan has all its stages, so that no table is lost."""
    with suppress(InputError, OSError):
        return is_abandoned(folder) and folder not in file.parents and set(read_manifest(folder).stages) <= set(stages)
    return False


def _needs_its_spare_name(file: Path, results: Path) -> bool:
    """A file that has published under its longer name keeps that, even once the shorter one is free."""
    name, spare = _possible_names(file)
    if _has_spare_folder(file, results):
        return True
    if not (results / name).exists():  # The project may have been renamed.
        return any(folder.name.endswith(spare.removeprefix(name)) for folder in _folders_of(file, results))
    owner = _owner(results / name, file)
    return owner is not None and owner != file and owner.parent == file.parent


def _has_spare_folder(file: Path, results: Path) -> bool:
    spares = [results / name for name in _possible_names(file)[1:] if (results / name / MANIFEST).exists()]
    return any(_stored_owner(folder) == file or not _stored_owner(folder) for folder in spares)


def _require_free(file: Path, results: Path, name: str) -> None:
    """Refuse another file's folder, and one that a file system without case would take for it."""
    folders = [folder for folder in _folders(results) if _folded(folder.name) == _folded(name)]
    for folder in [folder for folder in folders if folder.name == name] or folders:
        if (owner := _owner(folder, file)) and owner != file:
            raise InputError(
                f"{file}: name: {owner} goes by the same name, so one would replace the other's table in {folder}. "
                "Set another `name` in one of them."
            )


def _owner(folder: Path, file: Path) -> Path | None:
    """Return whose the folder is. Where none is stored, it is whichever file beside `file` alone goes by its name."""
    if _stored_owner(folder) or not (folder / MANIFEST).exists():
        return noted_owner(folder)
    beside = {path.resolve() for path in file.parent.glob("*.toml") if "tasks" in _document(path)}
    files = sorted(
        path
        for path in beside
        if _possible_names(path)[0] == folder.name and not _has_spare_folder(path, folder.parent)
    )
    files = [path for path in files if "name" in _document(path)] or files
    if len(files) > 1:
        raise InputError(
            f"{folder} does not say whose it is, and {' and '.join(map(str, files))} go by its name. "
            f'Set `name = "{folder.name}"` in the one that it belongs to, and only there.'
        )
    return files[0] if files else None


def _possible_names(file: Path) -> list[str]:
    name = _document(file).get("name")
    return [name] if isinstance(name, str) else [file.parent.name, f"{file.parent.name}-{file.stem}"]


def _document(file: Path) -> dict[str, Any]:
    """Return what a file holds, or nothing if it is no TOML. Loading a pipeline reports its mistakes."""
    try:
        return tomllib.loads(read_text(file)) if file.is_file() else {}  # A pipe can be read only once.
    except (InputError, OSError, ValueError, RecursionError):
        return {}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
