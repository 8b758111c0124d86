"""Reads a data stage's source and selects its split's examples. The data worker and planning's survey call this."""

from collections.abc import Container, Iterator
from pathlib import Path

from tuneproof.data.columns import Columns
from tuneproof.data.example import IMAGES, Example
from tuneproof.data.formats.files import open_table
from tuneproof.data.formats.generators import Generator
from tuneproof.data.formats.hub import Dataset, folder_content, open_dataset_folder, open_hub_dataset
from tuneproof.data.formats.table import Table
from tuneproof.data.layout import ColumnLayout
from tuneproof.data.rows.images import Images
from tuneproof.data.splits import Index, contenders
from tuneproof.errors import InputError
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import DataFolder, DataRecipe, DataSource


def open_source(
    source: DataSource, path: Path | None, columns: Columns, name: str, decodes: bool = True
) -> ColumnLayout:
    """Open a source, which errors will call `name`. Unless it `decodes` images, it checks their headers alone."""
    folder = None
    if isinstance(source, Generator):
        rows = list(source.rows())
        table = Table(lambda: iter(rows), is_ragged=True)
    elif isinstance(source, Dataset):
        table = open_hub_dataset(source, columns.is_header)
    else:
        assert path
        if isinstance(source, DataFolder):
            table = open_dataset_folder(path, source.content, source.config, source.split, columns.is_header)
            folder = path
        else:
            table, folder = open_table(path, columns.is_header, source.sheet), path.parent
    return columns.layout(table, name, Images(folder, decodes))


ExamplesWithKept = Iterator[tuple[Example, bool]]
CHANGED = "changed after this run was planned. Run the same command again."


def source_name(job: Job[DataRecipe]) -> str:
    return str(job.files.get("source") or f"tasks.{job.label.task}: {job.recipe.source}")


def layout_of(job: Job[DataRecipe]) -> ColumnLayout:
    return open_source(job.recipe.source, job.files.get("source"), job.recipe.columns, source_name(job))


def select(job: Job[DataRecipe], index: Index, taken: Container[str]) -> list[int]:
    """Return the rows that make the split. `taken` holds the content keys of the splits before it."""
    recipe, rows = job.recipe, [row for row, key in enumerate(index.keys) if key not in taken]
    if not rows:
        raise _nothing_left(job)
    if recipe.held_out:
        rows = index.hold_out(rows, recipe.held_out_size, recipe.split_seed)
    return index.sample(rows, recipe.limit, recipe.split_seed) if recipe.limit else rows


def freeze(job: Job[DataRecipe], taken: Container[str]) -> ExamplesWithKept:
    """Yield the split's examples with True, and those that another split has taken with False. Images are copied."""
    recipe = job.recipe
    if isinstance(recipe.source, DataFolder) and folder_content(job.files["source"]) != recipe.source.content:
        raise InputError(f"{source_name(job)} {CHANGED}")
    layout = layout_of(job)
    if layout.images or (recipe.limit and not recipe.held_out):
        return _in_two_passes(job, layout, taken)
    return _held_out(job, layout, taken) if recipe.held_out else _whole(job, layout, taken)


def _held_out(job: Job[DataRecipe], layout: ColumnLayout, taken: Container[str]) -> ExamplesWithKept:
    entries = contenders(layout.entries(), taken, job.recipe.held_out_size, job.recipe.split_seed)
    kept = set(select(job, Index.of(entries), taken))
    for row, entry in enumerate(entries):
        if row in kept or entry.key in taken:
            yield layout.example(entry.place, entry.row), row in kept


def _whole(job: Job[DataRecipe], layout: ColumnLayout, taken: Container[str]) -> ExamplesWithKept:
    is_any_kept = False
    for example in layout.examples():
        is_kept = example.content_key not in taken
        is_any_kept |= is_kept
        yield example, is_kept
    if not is_any_kept:
        raise _nothing_left(job)


def _in_two_passes(job: Job[DataRecipe], layout: ColumnLayout, taken: Container[str]) -> ExamplesWithKept:
    index = Index.of(layout.entries())
    if layout.images and job.recipe.images not in (None, layout.images.content()):
        raise InputError(f"{source_name(job)}: one of its images {CHANGED}")
    kept = set(select(job, index, taken))
    rows = [row for row, key in enumerate(index.keys) if row in kept or key in taken]
    examples = layout.examples(set(rows))
    if layout.images:
        (job.folder / IMAGES).mkdir(exist_ok=True)
    for row in rows:
        if layout.images:
            layout.images.copy_to = job.folder / IMAGES if row in kept else None
        yield next(examples), row in kept


def _nothing_left(job: Job[DataRecipe]) -> InputError:
    return InputError(
        f"{source_name(job)}: every prompt is in the {' or '.join(job.recipe.without)} split too, so none is left for "
        f"{job.label.split}. Give each split its own prompts, or leave `test` out and set a small `test_size`."
    )
