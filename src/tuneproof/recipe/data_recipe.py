"""The recipe of a data stage, and what all recipes share."""

from functools import cached_property
from typing import Any, Literal

from tuneproof.storage import Frozen, digest
from tuneproof.tasks.columns import Columns
from tuneproof.tasks.data.hub import Dataset
from tuneproof.tasks.generators import Generator

Split = Literal["train", "validation", "test"]


class Recipe(Frozen):
    format: Literal[1] = 1
    code: str
    """Digest of the tuneproof source that the stage runs."""

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.plain())

    @property
    def target(self) -> Any:
        """The `TargetRecipe` that its episodes are played against, if it has one."""
        prompting = getattr(self, "prompting", None)
        return prompting and prompting.target


class DataFile(Frozen):
    suffix: str
    content: str
    sheet: str | None = None


class DataFolder(Frozen):
    """A Hugging Face dataset on this machine."""

    content: str
    config: str | None
    split: str


DataSource = DataFile | DataFolder | Dataset | Generator


class DataRecipe(Recipe):
    kind: Literal["data"] = "data"
    source: DataSource
    columns: Columns
    held_out: bool = False
    """Keep only `held_out_size` of the source's prompts."""
    held_out_size: int | None = None
    limit: int | None = None
    split_seed: int = 0
    images: str | None = None
    """Digest of the image files that the source's rows name."""
    shares_source: bool = False
    """The test split is held out of this split's source."""
    without: dict[str, str]
    """By split, the data stages whose prompts are removed."""
    software: dict[str, str]
