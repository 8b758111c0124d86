"""Makes the examples of a data stage from its source."""

from collections.abc import Iterable
from typing import NamedTuple

from tuneproof.errors import InputError
from tuneproof.recipe.data_recipe import DataRecipe
from tuneproof.recipe.stage import Job
from tuneproof.tasks.example import Example
from tuneproof.tasks.generators import Generator
from tuneproof.tasks.readers import read_rows
from tuneproof.tasks.split import hold_out, separate


class Kept(NamedTuple):
    examples: list[Example]
    removed: list[Example]
    """Rows of the source that belong to another split."""


def source_name(job: Job[DataRecipe]) -> str:
    return str(job.files.get("source") or f"tasks.{job.label.task}: {job.recipe.source}")


def freeze(job: Job[DataRecipe], other_splits: Iterable[Example]) -> Kept:
    recipe = job.recipe
    if isinstance(recipe.source, Generator):
        rows = recipe.source.rows()
    else:
        rows = read_rows(job.files["source"], recipe.columns.is_header)
    examples = recipe.columns.examples(rows, source_name(job))
    if recipe.held_out:
        examples = hold_out(examples, recipe.held_out_size)
    kept, removed = separate(examples, other_splits)
    if not kept:
        raise InputError(
            f"{source_name(job)}: every prompt is in the {' or '.join(recipe.without)} split too, so none is left for "
            f"{job.label.split}. Give each split its own prompts, or leave `test` out and set a small `test_size`."
        )
    return Kept(kept, removed)
