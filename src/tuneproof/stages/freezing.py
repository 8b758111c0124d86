"""Reads a split's source and selects its examples. Planning and the data worker both do, and must agree."""

import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from tuneproof.data.columns import Columns
from tuneproof.data.example import IMAGES, PLACES, Example, read_examples, read_places
from tuneproof.data.formats.files import open_table
from tuneproof.data.formats.generators import Generator
from tuneproof.data.formats.hub import open_dataset_folder, open_hub_dataset
from tuneproof.data.formats.prepared import read_prepared
from tuneproof.data.formats.sources import Dataset
from tuneproof.data.formats.table import IsHeader, Table
from tuneproof.data.hashing import example_hash, joined, prompt_hash, row_hash
from tuneproof.data.layout import ColumnLayout
from tuneproof.data.mixture import Mixture
from tuneproof.data.rows.images import Images
from tuneproof.data.splits import Index, contenders
from tuneproof.errors import InputError
from tuneproof.stages.job import Job
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import DataFolder, DataRecipe, DataSource, Selection
from tuneproof.storage import digest, write_atomically

ExamplesWithKept = Iterator[tuple[Example, bool]]
CHANGED = "changed after this run was planned. Run the same command again."


def open_source(
    source: DataSource,
    path: Path | None,
    columns: Columns,
    name: str,
    decodes: bool = True,
    prepared: Path | None = None,
) -> ColumnLayout:
    """Open a source, which errors will call `name`. Unless it `decodes` images, it checks their headers alone.

    If the task has a `prepare` function, the rows are read from the `prepared` file.
    """
    table = read_prepared(prepared) if prepared else source_table(source, path, columns.is_header)
    folder = path.parent if path and not isinstance(source, DataFolder) else path
    return columns.layout(table, name, Images(folder, decodes))


def source_table(source: DataSource, path: Path | None, is_header: IsHeader) -> Table:
    if isinstance(source, Generator):
        return source.table()
    if isinstance(source, Dataset):
        return open_hub_dataset(source, is_header)
    assert path
    if isinstance(source, DataFolder):
        return open_dataset_folder(path, source.config, source.split, is_header)
    return open_table(path, is_header, source.sheet, source.encoding)


def source_role(index: int) -> str:
    """Return the key of a data stage's first or further source among its job's files."""
    return f"source {index + 1}" if index else "source"


def prepared_role(index: int) -> str:
    """Return the key of the file with what `prepare` made of that source."""
    return f"prepared {source_role(index)}"


class SplitSource(NamedTuple):
    """This is where one split's rows are on this machine, and how they are chosen."""

    selection: Selection
    files: dict[str, Path]
    """These are the sources that lie on this machine, by their `source_role`."""
    label: Label
    earlier: tuple[str, ...]
    """These splits claim their prompts first."""

    @classmethod
    def of(cls, job: Job[DataRecipe]) -> Self:
        return cls(job.recipe, job.files, job.label, tuple(job.recipe.without))

    @property
    def path(self) -> Path | None:
        return self.files.get(source_role(0))

    @property
    def name(self) -> str:
        """Errors call the source by this name."""
        return " + ".join(self.names)

    @property
    def names(self) -> list[str]:
        return [name for _, _, name in self._sources()]

    @property
    def reading_key(self) -> str:
        """Splits share this key if they make the same examples of the same rows."""
        return f"{self.name} {self.files}" + self.selection.model_dump_json(include={"source", "mixed_with", "columns"})

    def layout(self, decodes: bool = True) -> ColumnLayout | Mixture:
        layouts = self.layouts(decodes)
        return Mixture(layouts) if len(layouts) > 1 else layouts[0]

    def layouts(self, decodes: bool = True) -> list[ColumnLayout]:
        columns = self.selection.columns
        return [
            open_source(source, path, columns, name, decodes, self.files.get(prepared_role(index)))
            for index, (source, path, name) in enumerate(self._sources())
        ]

    def _sources(self) -> Iterator[tuple[DataSource, Path | None, str]]:
        for index, source in enumerate((self.selection.source, *self.selection.mixed_with)):
            path = self.files.get(source_role(index))
            yield source, path, str(path or f"tasks.{self.label.task}: {source}")

    def select(self, index: Index, taken: Container[str]) -> list[int]:
        """Return the rows that make the split. `taken` holds the content keys of the earlier splits."""
        selection, rows = self.selection, [row for row, key in enumerate(index.keys) if key not in taken]
        if not rows:
            raise InputError(
                f"{self.name}: every prompt is in the {' or '.join(self.earlier)} split too, so none is left for "
                f"{self.label.split}. Give each split its own prompts, or leave `test` out and set a small `test_size`."
            )
        if selection.held_out:
            rows = index.hold_out(rows, selection.held_out_size, selection.split_seed)
        if not selection.limit:
            return rows
        if selection.limits_prompts:
            return index.sample_prompts(rows, selection.limit, selection.split_seed)
        # What a limit leaves of the held-out rows goes to training, so their answers must have no say in the draw.
        return index.sample(rows, selection.limit, selection.split_seed, by_prompt=selection.held_out)

    def changed(self) -> InputError:
        return InputError(f"{self.name} {CHANGED}")


def freeze(job: Job[DataRecipe], taken: Container[str]) -> ExamplesWithKept:
    """Yield the split's examples with True, and those that another split has taken with False. Images are copied.

    At the end, it refuses them unless they are those that planning read.
    """
    recipe, split = job.recipe, SplitSource.of(job)
    layout = split.layout()
    if layout.images or (recipe.limit and not recipe.held_out):
        examples = _in_two_passes(split, layout, taken, job.folder / IMAGES)
    elif recipe.held_out and isinstance(layout, ColumnLayout):
        examples = _held_out(split, layout, taken)
    else:
        examples = ((example, example.content_key not in taken) for example in layout.examples())
    kept, removed, places = bytearray(), bytearray(), []
    for example, is_kept in examples:
        if is_kept:
            kept += example_hash(example, row_hash(example, split.path))
            places.append(example.place)
        else:
            removed += prompt_hash(example, example.content_key)
        yield example, is_kept
    if (joined([kept]), joined([removed])) != (recipe.examples, recipe.removed):
        raise split.changed()
    write_atomically(job.folder / PLACES, json.dumps(places))


def renumber(job: Job[Any]) -> None:
    """Tell a finished data stage where its rows stand today, if they have moved, as after a new blank line."""
    if not (job.outline and job.receipt()) or digest(read_places(job.folder)) == job.outline.places:
        return
    split = SplitSource.of(job)
    layout = split.layout(decodes=False)
    taken = {example.content_key for folder in job.inputs.values() for example in read_examples(folder)}
    rows = set(split.select(Index.of(layout.entries()), taken))
    places = [place for row, (place, _) in enumerate(layout.rows()) if row in rows]
    if digest(places) == job.outline.places:
        write_atomically(job.folder / PLACES, json.dumps(places))


def _held_out(split: SplitSource, layout: ColumnLayout, taken: Container[str]) -> ExamplesWithKept:
    entries = contenders(layout.entries(), taken, split.selection.held_out_size, split.selection.split_seed)
    kept = set(split.select(Index.of(entries), taken))
    for row, entry in enumerate(entries):
        if row in kept or entry.key in taken:
            yield layout.example(entry.place, entry.row), row in kept


def _in_two_passes(
    split: SplitSource, layout: ColumnLayout | Mixture, taken: Container[str], images: Path
) -> ExamplesWithKept:
    index = Index.of(layout.entries())
    if layout.images and split.selection.images not in (None, layout.images.content()):
        raise InputError(f"{split.name}: one of its images {CHANGED}")
    kept = set(split.select(index, taken))
    rows = [row for row, key in enumerate(index.keys) if row in kept or key in taken]
    examples = layout.examples(set(rows))
    if layout.images:
        images.mkdir(exist_ok=True)
    for row in rows:
        if layout.images:
            layout.images.copy_to = images if row in kept else None
        if (example := next(examples, None)) is None:
            raise split.changed()
        yield example, row in kept
