"""The keys of a task's table that say what its examples are, and the data recipes that they make."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from tuneproof.config.task_data import (
    TaskData,
)
from tuneproof.data.columns import Columns, Opening
from tuneproof.data.formats.files import WORKBOOKS
from tuneproof.data.formats.generators import Generator
from tuneproof.data.formats.hub import folder_content, pinned_commit
from tuneproof.data.formats.limits import check_file
from tuneproof.errors import InputError
from tuneproof.planning.resolver import Resolver
from tuneproof.runtime import software
from tuneproof.stages.freezing import open_source
from tuneproof.stages.recipes import DataFile, DataFolder, DataSource, Split
from tuneproof.storage import file_digest

READING_PACKAGES = {".parquet": ["pyarrow"], ".arrow": ["pyarrow"]} | {suffix: ["openpyxl"] for suffix in WORKBOOKS}


_identified: WeakKeyDictionary[Resolver, dict[Any, tuple[DataSource, Path | None, str | None]]] = WeakKeyDictionary()
"""Splits that share a source hash it once."""


def data_fields(
    name: str, task: TaskData, split: Split, opening: Opening, resolver: Resolver
) -> tuple[dict[str, Any], Path | None]:
    """The fields of a split's recipe, all but `code` and `without`, and its source's path."""
    held_out = getattr(task, split) is None
    key, columns = "train" if held_out else split, task.columns(opening)
    known = _identified.setdefault(resolver, {})
    if (name, key) not in known:
        source, path = _identify(f"tasks.{name}", task, key, resolver)
        known[name, key] = source, path, _image_files(source, path, columns) if task.images and path else None
    source, path, images = known[name, key]
    limit = {"train": task.limit, "test": task.test_limit}.get(split)
    if isinstance(source, DataFile):
        packages = READING_PACKAGES.get(source.suffix, [])
    else:
        packages = ["reasoning-gym"] if isinstance(source, Generator) else ["datasets", "pyarrow"]
    return {
        "source": source,
        "columns": columns,
        "held_out": held_out,
        "held_out_size": getattr(task, f"{split}_size") if held_out else None,
        "limit": limit,
        "split_seed": task.split_seed if held_out or limit else 0,
        "images": images,
        "shares_source": split != "test" and key == "train" and task.test is None,
        "software": software.own_versions(packages),
    }, path


def _identify(table: str, task: TaskData, key: str, resolver: Resolver) -> tuple[DataSource, Path | None]:
    source = getattr(task, key)
    if isinstance(source, Generator):
        return source, None
    if isinstance(source, str):
        path = resolver.user_file(f"{table}.{key}", source)
        with resolver.at(f"{table}.{key}"):
            check_file(path)
        suffix = path.suffix.lower()
        sheet = task.sheet.get(key) if isinstance(task.sheet, dict) else task.sheet
        return DataFile(suffix=suffix, content=file_digest(path), sheet=sheet if suffix in WORKBOOKS else None), path
    folder, split = (resolver.folder / Path(source.dataset).expanduser()).resolve(), source.split or key
    with resolver.at(f"{table}.{key}"):
        if not folder.is_dir():
            return source.model_copy(update={"split": split, "revision": pinned_commit(source)}), None
        if source.revision:
            raise InputError(f"{source} is a folder, which has no revisions. Remove `revision`.")
        if resolver.folder.is_relative_to(folder):
            raise InputError(f"{source} holds the pipeline file too. Give the dataset a folder of its own.")
    return DataFolder(content=folder_content(folder), config=source.config, split=split), folder


def _image_files(source: DataSource, path: Path, columns: Columns) -> str:
    layout = open_source(source, path, columns, str(path), decodes=False)
    shown = {any(turn.images for turn in (*one.messages, *one.demonstration)) for one in layout.examples()}
    if True not in shown:
        raise InputError(f"{path}: no row has an image. Name their column with `images = ...`, or remove that key.")
    assert layout.images
    return layout.images.content()
