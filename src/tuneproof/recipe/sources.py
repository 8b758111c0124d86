"""Opens the source that a data recipe names."""

from pathlib import Path

from tuneproof.recipe.data_recipe import DataFolder, DataSource
from tuneproof.tasks.columns import Columns
from tuneproof.tasks.data.hub import Dataset, open_dataset_folder, open_hub_dataset
from tuneproof.tasks.data.images import Images
from tuneproof.tasks.data.layout import Layout
from tuneproof.tasks.data.table import Table
from tuneproof.tasks.generators import Generator
from tuneproof.tasks.readers import open_table


def open_source(source: DataSource, path: Path | None, columns: Columns, name: str, decodes: bool = True) -> Layout:
    """`name` is for errors. Unless it `decodes` them, images are checked by their headers alone."""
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
