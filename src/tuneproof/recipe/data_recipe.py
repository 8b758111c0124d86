"""The recipe of a data stage, and what all recipes share."""

from functools import cached_property
from typing import Literal

from tuneproof.storage import Frozen, digest
from tuneproof.tasks.columns import Columns
from tuneproof.tasks.generators import Generator

Split = Literal["train", "validation", "test"]


class Recipe(Frozen):
    format: Literal[1] = 1
    code: str
    """Digest of the tuneproof source that the stage runs."""

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.plain())


class DataFile(Frozen):
    suffix: str
    content: str


class DataRecipe(Recipe):
    kind: Literal["data"] = "data"
    source: DataFile | Generator
    columns: Columns
    held_out: bool = False
    """Keep only `held_out_size` of the source's prompts."""
    held_out_size: int | None = None
    shares_source: bool = False
    """The test split is held out of this split's source."""
    without: dict[str, str]
    """By split, the data stages whose prompts are removed."""
    software: dict[str, str]
