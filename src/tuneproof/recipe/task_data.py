"""The keys of a task's table that say what its examples are, and the data recipes that they make."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from tuneproof.recipe import environment
from tuneproof.recipe.data_recipe import DataFile, Split
from tuneproof.recipe.resolver import Resolver
from tuneproof.recipe.settings import Count, Name, Settings
from tuneproof.storage import file_digest
from tuneproof.tasks.columns import Columns, Opening
from tuneproof.tasks.generators import Generator

Source = Annotated[
    Annotated[Name, Tag("<file>")] | Annotated[Generator, Tag("<generator>")],
    Discriminator(lambda value: "<generator>" if isinstance(value, dict | Generator) else "<file>"),
]
SOURCE_TABLES: dict[str, Any] = {"<file>": Generator, "<generator>": Generator}
"""By the tag that pydantic puts in an error's location, the table whose keys are valid there."""


class TaskData(Settings):
    train: Source
    test: Source | None = None
    """Left out, the test items are held out of `train`."""
    test_size: Count | None = None
    validation: Source | None = None
    prompt: Name | None = None
    answer: Name | None = None
    system: str | None = None
    images: bool | Name = False

    @property
    def splits(self) -> list[Split]:
        """In the order in which they claim their prompts."""
        return ["test", "validation", "train"] if self.validation else ["test", "train"]

    def data_problem(self) -> str | None:
        """Keys that contradict each other, as "key: what is wrong. The remedy."."""
        if self.test is not None and self.test_size is not None:
            return "test_size: it holds items out of `train`, but `test` is given. Remove one of them."
        return None


def data_fields(
    name: str, task: TaskData, split: Split, opening: Opening, resolver: Resolver
) -> tuple[dict[str, Any], Path | None]:
    """The fields of a split's recipe, all but `code` and `without`, and its source's path."""
    held_out = getattr(task, split) is None
    key = "train" if held_out else split
    source, path = getattr(task, key), None
    if isinstance(source, str):
        path = resolver.user_file(f"tasks.{name}.{key}", source)
        source = DataFile(suffix=path.suffix.lower(), content=file_digest(path))
    return {
        "source": source,
        "columns": Columns(prompt=task.prompt, answer=task.answer, system=task.system, opening=opening),
        "held_out": held_out,
        "held_out_size": task.test_size if held_out else None,
        "shares_source": split == "train" and task.test is None,
        "software": {} if path else environment.versions(["reasoning-gym"]),
    }, path
