"""Pins each of a task's data sources to its content or its commit, for the recipes that building.py makes."""

from pathlib import Path
from typing import Any

from tuneproof.config.task_data import TaskData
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


class TaskSources:
    """Identifies the sources of one task. Splits that share a source hash it once."""

    def __init__(self, name: str, task: TaskData, resolver: Resolver) -> None:
        self._name, self._task, self._resolver = name, task, resolver
        self._identified: dict[str, tuple[DataSource, Path | None, str | None]] = {}

    def data_fields(self, split: Split, opening: Opening) -> tuple[dict[str, Any], Path | None]:
        """Return the fields of a split's recipe, all but `code` and `without`, and the path of its source."""
        task, columns = self._task, self._task.columns(opening)
        held_out = getattr(task, split) is None
        key = "train" if held_out else split
        if key not in self._identified:
            source, path = _identify(f"tasks.{self._name}", task, key, self._resolver)
            images = _image_files(source, path, columns) if task.images and path else None
            self._identified[key] = source, path, images
        source, path, images = self._identified[key]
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
    # Every row is read, because the layout collects the digests of the images on the way.
    if not sum(len(turn.images) for row in layout.examples() for turn in (*row.messages, *row.demonstration)):
        raise InputError(f"{path}: no row has an image. Name their column with `images = ...`, or remove that key.")
    assert layout.images
    return layout.images.content()
