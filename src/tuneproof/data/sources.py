"""How a pipeline file names a source of examples, for a task's splits and for a run's own `train`.

Every worker imports this module, so it imports no reader.
"""

from typing import Annotated, Any

from pydantic import Discriminator, Field, JsonValue, Tag

from tuneproof.settings import DataSeed, Name
from tuneproof.storage import Frozen


class Generator(Frozen):
    generator: str
    size: int = Field(default=1000, ge=1, le=10_000_000)
    """The number of distinct questions."""
    seed: DataSeed = 0
    options: dict[str, JsonValue] = Field(default_factory=dict)

    def __str__(self) -> str:
        return f"generator {self.generator!r}"


class Dataset(Frozen):
    """A dataset. In a recipe, `dataset` is a hub id, `split` is set, and `revision` is a commit."""

    dataset: str = Field(min_length=1)
    config: str | None = None
    split: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        return f"dataset {self.dataset!r}"


def _kind(source: Any) -> str:
    if isinstance(source, dict):
        # By any of its keys, so that a misspelt one is explained by the right table.
        is_dataset = "generator" not in source and any(key in Dataset.model_fields or "data" in key for key in source)
        return "<dataset>" if is_dataset else "<generator>"
    return "<dataset>" if isinstance(source, Dataset) else "<generator>" if isinstance(source, Generator) else "<file>"


Source = Annotated[
    Annotated[Name, Tag("<file>")] | Annotated[Generator, Tag("<generator>")] | Annotated[Dataset, Tag("<dataset>")],
    Discriminator(_kind),
]
SOURCE_TABLES: dict[str, Any] = {"<file>": Generator, "<generator>": Generator, "<dataset>": Dataset}
"""For each tag that pydantic puts in an error's location, this is the table whose keys are valid there."""
