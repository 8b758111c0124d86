"""The keys of a task's table that say what its examples are. `Task` in pipeline.py adds the others."""

from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from tuneproof.data.columns import Columns, Opening
from tuneproof.data.formats.files import WORKBOOKS
from tuneproof.data.formats.generators import Generator
from tuneproof.data.formats.hub import Dataset
from tuneproof.data.rows.cells import template_fields
from tuneproof.data.rows.choices import GoldForm
from tuneproof.data.rows.filters import Condition
from tuneproof.settings import Count, Name, Settings
from tuneproof.stages.recipes import Split


def _kind(source: Any) -> str:
    if isinstance(source, dict):
        # By any of its keys, so that a misspelt one is explained by the right table.
        is_dataset = "generator" not in source and any(key in Dataset.model_fields or "data" in key for key in source)
        return "<dataset>" if is_dataset else "<generator>"
    return "<dataset>" if isinstance(source, Dataset) else "<generator>" if isinstance(source, Generator) else "<file>"


def _template(text: str) -> str:
    template_fields(text)
    return text


def _condition(given: Any) -> Any:
    Condition.of(given)
    return given


def _choices(given: Any) -> Any:
    is_list = isinstance(given, list) and len(given) > 1 and all(isinstance(name, str) and name for name in given)
    if not (is_list or (isinstance(given, str) and given)):
        raise ValueError("Name the column that lists the options, or a column for each option")
    return given


Source = Annotated[
    Annotated[Name, Tag("<file>")] | Annotated[Generator, Tag("<generator>")] | Annotated[Dataset, Tag("<dataset>")],
    Discriminator(_kind),
]
SOURCE_TABLES: dict[str, Any] = {"<file>": Generator, "<generator>": Generator, "<dataset>": Dataset}
"""For each tag that pydantic puts in an error's location, this is the table whose keys are valid there."""
Template = Annotated[Name, AfterValidator(_template)]


def _sheets(value: Any) -> Any:
    is_table = isinstance(value, dict) and value.keys() <= set(get_args(Split))
    if not all(name and isinstance(name, str) for name in (value.values() if is_table else [value])):
        raise ValueError("Give a sheet's name, or a table of names under train, validation and test")
    return value


class TaskData(Settings):
    train: Source
    test: Source | None = None
    """Without this source, the test items are held out of `train`."""
    test_size: Count | None = None
    validation: Source | None = None
    validation_size: Count | None = None
    split_seed: int = Field(default=0, ge=0)
    limit: Count | None = None
    test_limit: Count | None = None
    filter: dict[Name, Annotated[Any, AfterValidator(_condition)]] = Field(default_factory=dict)
    sheet: Annotated[str | dict[str, str], BeforeValidator(_sheets)] | None = None
    prompt: Name | None = None
    template: Template | None = None
    answer: Name | None = None
    target: Template | None = None
    choices: Annotated[str | list[str], BeforeValidator(_choices)] | None = None
    answer_is: GoldForm | None = None
    system: str | None = None
    images: bool | Name = False

    @property
    def splits(self) -> list[Split]:
        """These are the task's splits, in the order in which they claim their prompts."""
        return ["test", "validation", "train"] if self.validation or self.validation_size else ["test", "train"]

    def data_problem(self) -> str | None:
        """Return "key: what is wrong. The remedy." if keys contradict each other."""
        for split in ("test", "validation"):
            if getattr(self, split) is not None and getattr(self, f"{split}_size") is not None:
                return f"{split}_size: it holds items out of `train`, but `{split}` is given. Remove one of them."
        if self.template is not None and self.prompt is not None:
            return "template: it makes the prompt, but `prompt` is given. Remove `prompt`; write its column in braces."
        if self.template is not None and not (template_fields(self.template) or self.images or self.choices):
            return "template: it names no column, so all prompts would be equal. Write one in braces, as {question}."
        if self.answer_is and not self.choices:
            return "answer_is: it says how an answer names an option, but there are no `choices`. Remove it."
        files = [source for source in (self.train, self.test, self.validation) if isinstance(source, str)]
        if self.sheet and not any(file.lower().endswith(WORKBOOKS) for file in files):
            return "sheet: no source is an .xlsx file. Remove it."
        return None

    def columns(self, opening: Opening) -> Columns:
        plain = self.model_dump(include=Columns.model_fields.keys() - {"filter"})
        conditions = {column: Condition.of(given) for column, given in sorted(self.filter.items())}
        return Columns(**plain, opening=opening, filter=conditions)
