"""Opens a split's source, for planning, and reads the rows that planning chose, for the data stage."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from tuneproof.data.columns import Columns
from tuneproof.data.example import IMAGES, PLACES, Example, read_places
from tuneproof.data.formats.files import open_table
from tuneproof.data.formats.generators import open_generator
from tuneproof.data.formats.hub import open_dataset_folder, open_hub_dataset
from tuneproof.data.formats.prepared import read_prepared
from tuneproof.data.formats.table import IsHeader, Table
from tuneproof.data.hashing import example_hash, examples_digest, row_hash
from tuneproof.data.shapes.columns import ColumnFinder
from tuneproof.data.shapes.layout import ColumnLayout
from tuneproof.data.shapes.mixture import Mixture
from tuneproof.data.shapes.rows.images import Images
from tuneproof.data.sources import Dataset, Generator
from tuneproof.errors import InputError
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import DataFolder, DataSource, Selection
from tuneproof.stages.stage import DataStage
from tuneproof.storage import digest, write_atomically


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
    table = read_prepared(prepared) if prepared else source_table(source, path, ColumnFinder(columns).is_header)
    folder = path.parent if path and not isinstance(source, DataFolder) else path
    return ColumnFinder(columns).layout(table, name, Images(folder, decodes))


def source_table(source: DataSource, path: Path | None, is_header: IsHeader) -> Table:
    if isinstance(source, Generator):
        return open_generator(source)
    if isinstance(source, Dataset):
        return open_hub_dataset(source, is_header)
    assert path
    if isinstance(source, DataFolder):
        return open_dataset_folder(path, source.config, source.split, is_header)
    return open_table(path, is_header, source.sheet, source.encoding)


def source_role(index: int) -> str:
    """Return the key of a data stage's first or further source among its stage's files."""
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
    earlier: dict[str, str]
    """The splits that claim their items first: what this one calls each, and its key among all that are planned."""

    @classmethod
    def of(cls, stage: DataStage) -> Self:
        return cls(stage.recipe, stage.files, stage.label, {role: role for role in stage.recipe.without})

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
        return f"{self.name} {self.files}" + self.selection.model_dump_json(
            include={"source", "mixed_with", "columns", "group", "near_duplicates"}
        )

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

    def changed(self) -> InputError:
        what = f"{self.name} or one of its images" if self.selection.images else self.name
        return InputError(f"{what} changed after this run was planned. Run the same command again.")


def freeze(stage: DataStage) -> Iterator[tuple[int, Example, bool]]:
    """Yield the split's examples with True, and the repeats to report with False, each after its row in the source.

    Images are copied. At the end, it refuses the examples unless they are those that planning read.
    """
    split, outline = SplitSource.of(stage), stage.outline
    layout, kept = split.layout(), set(outline.positions())
    rows = sorted(kept | {row for row, _, _ in outline.repeats})
    examples = layout.examples(set(rows))
    if layout.images:
        (stage.folder / IMAGES).mkdir(exist_ok=True)
    hashes, places = [], []
    for row in rows:
        if layout.images:
            layout.images.copy_to = stage.folder / IMAGES if row in kept else None
        if (example := next(examples, None)) is None:
            raise split.changed()
        if row in kept:
            hashes.append(example_hash(example, row_hash(example, split.path)))
            places.append(example.place)
        if row in outline.copies:
            example = example.replace(counts_as=outline.copies[row])
        yield row, example, row in kept
    if examples_digest(hashes, outline.copies) != stage.recipe.examples:
        raise split.changed()
    write_atomically(stage.folder / PLACES, json.dumps(places))


def renumber(stage: DataStage) -> None:
    """Tell a finished data stage where its rows stand today, if they have moved, as after a new blank line."""
    if not stage.receipt() or digest(read_places(stage.folder)) == stage.outline.places:
        return
    rows = set(stage.outline.positions())
    places = [place for row, (place, _) in enumerate(SplitSource.of(stage).layout(decodes=False).rows()) if row in rows]
    if digest(places) == stage.outline.places:
        write_atomically(stage.folder / PLACES, json.dumps(places))
