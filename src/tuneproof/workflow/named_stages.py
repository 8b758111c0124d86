"""Finds the stages that pipeline files name by path, as an adapter, a model or data, so that `clean` spares them.

The files are read as they are now, and not planned: one that is half edited, or has never run, still needs its inputs.
"""

import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any

from tuneproof.data.formats.text import read_text
from tuneproof.data.notes import read_note, write_note
from tuneproof.errors import InputError
from tuneproof.planning.resolve.foreign import read_foreign
from tuneproof.planning.resolve.lineage import Lineages
from tuneproof.records.folders import OWNERS
from tuneproof.stages.store import STAGES, Store
from tuneproof.storage import digest

BORROWERS = Path(STAGES, ".borrowers")
"""Like OWNERS, this holds paths of pipeline files: those that name a stage here, wherever their own results go."""


def note_borrower(file: Path) -> None:
    """Make the pipeline file known to each results folder in whose stages it names something."""
    for path in _named_paths(file):
        for results in [folder.parent for folder in path.parents if folder.name == STAGES]:
            if (results / OWNERS).is_dir():
                relative = os.path.relpath(file.resolve(), results)
                write_note(results / BORROWERS / digest(relative)[:16], json.dumps(relative))


def named_stages(results: Path) -> dict[Path, Path]:
    """Return each stage that a pipeline file names, or names something in, with that file.

    A trained model brings the stages that tell what it learnt from, which an import of it must not be tested on.
    """
    store = Store(results)
    stages, lineages = {folder.resolve(): folder for folder in store}, Lineages(store)
    named: dict[Path, Path] = {}
    for file in _pipeline_files(results):
        text = file.read_bytes()
        named |= {folder: file for folder in stages.values() if folder.name.encode() in text}
        paths = _named_paths(file)
        for path in filter(Path.is_dir, paths):
            with suppress(InputError, OSError):  # It holds no model.
                if training := read_foreign(path, store).fingerprints.get("train"):
                    lineage = lineages.of(training)
                    named |= dict.fromkeys([*lineage.stages, *lineage.data], file)
        places = {place for path in paths for place in (path, *path.parents)}
        named |= {stages[place]: file for place in places & stages.keys()}
    return named


def _pipeline_files(results: Path) -> list[Path]:
    """Return the files that have run here or borrowed from here, and those that lie beside them or the results."""
    notes = [read_note(path) for folder in (OWNERS, BORROWERS) for path in (results / folder).glob("*")]
    known = {(results / note).resolve() for note in notes if isinstance(note, str)}
    folders = {Path.cwd(), results.resolve().parent, *(file.parent for file in known)}
    return sorted(filter(Path.is_file, known | {file for folder in folders for file in folder.glob("*.toml")}))


def _named_paths(file: Path) -> set[Path]:
    """Return where the file's texts lead if they are taken for paths. A named folder's entries may be links too."""
    try:
        document = tomllib.loads(read_text(file)) if file.is_file() else {}
    except (InputError, OSError, ValueError, RecursionError):
        return set()
    found = set()
    for name in {name for text in _texts(document) for name in (text, *text.split())}:
        with suppress(OSError, ValueError, RuntimeError):  # It is no possible path.
            path = file.resolve().parent / Path(name).expanduser()
            matches = [path, *path.glob("*"), *map(Path, glob(str(path)))]  # noqa: PTH207
            found |= {match.resolve() for match in matches if match.exists()}
    return found


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
