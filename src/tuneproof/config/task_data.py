"""The keys of a task's table that say what its examples are. `Task` in pipeline.py adds the others."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from tuneproof.data.cells import template_fields
from tuneproof.data.columns import Columns, GoldForm, Opening
from tuneproof.data.formats.files import TEXT_FILES, WORKBOOKS, suffix_of
from tuneproof.data.formats.text import known_encoding
from tuneproof.data.shapes.rows.filters import condition_of
from tuneproof.data.sources import Source
from tuneproof.settings import MOST_LISTED, Count, DataSeed, Name, Settings
from tuneproof.stages.recipes import NearDuplicates, Split


def _template(text: str) -> str:
    template_fields(text)
    return text


def _condition(given: Any) -> Any:
    condition_of(given)
    return given


def _choices(given: Any) -> Any:
    is_list = isinstance(given, list) and 1 < len(given) <= MOST_LISTED
    if not ((is_list and all(isinstance(name, str) and name for name in given)) or (isinstance(given, str) and given)):
        raise ValueError("Name the column that lists the options, or a column for each option")
    return given


Template = Annotated[Name, AfterValidator(_template)]


def _per_split(what: str, value: Any) -> Any:
    is_table = isinstance(value, dict) and value.keys() <= set(get_args(Split))
    if not all(name and isinstance(name, str) for name in (value.values() if is_table else [value])):
        raise ValueError(f"Give {what}'s name, or a table of names under train, validation, test and unlabelled")
    return value


def _encodings(value: Any) -> Any:
    if isinstance(_per_split("an encoding", value), dict):
        return {split: known_encoding(name) for split, name in value.items()}
    return known_encoding(value)


def _size(given: Any) -> Any:
    is_count = type(given) is int and given >= 1
    if not (is_count or (type(given) is float and 0 < given < 1)):
        raise ValueError(
            "Write a fraction above 0 and below 1, as 0.2 for 20%, or a number of items without a point, as 200"
        )
    return given


Size = Annotated[int | float, BeforeValidator(_size)]


class TaskData(Settings):
    train: Source | None = None
    """Without this source and the next, nothing trains on the task, and it only measures."""
    unlabelled: Source | None = None
    """Prompts without answers, for the runs that need none."""
    test: Source | None = None
    """Without this source, the test items are held out of `train`."""
    test_size: Size | None = None
    validation: Source | None = None
    validation_size: Size | None = None
    split_seed: DataSeed = 0
    group: Name | None = None
    """Rows with one value in this column stay on one side of every split."""
    near_duplicates: NearDuplicates = "remove"
    limit: Count | None = None
    test_limit: Count | None = None
    filter: dict[Name, Annotated[Any, AfterValidator(_condition)]] = Field(default_factory=dict)
    sheet: Annotated[str | dict[str, str], BeforeValidator(partial(_per_split, "a sheet"))] | None = None
    encoding: Annotated[str | dict[str, str], BeforeValidator(_encodings)] | None = None
    """Overrules what is detected for the task's text files."""
    prepare: Annotated[str | dict[str, str], BeforeValidator(partial(_per_split, "a function"))] | None = None
    """A function, as "rows.py:shape", that rewrites each row before the other keys apply."""
    prompt: Name | None = None
    template: Template | None = None
    answer: Name | None = None
    target: Template | None = None
    choices: Annotated[str | list[str], BeforeValidator(_choices)] | None = None
    answer_is: GoldForm | None = None
    system: str | None = None
    images: bool | Name = False

    @property
    def trains(self) -> bool:
        return bool(self.train or self.unlabelled)

    @property
    def splits(self) -> list[Split]:
        """The task's labelled splits, in the order in which they claim their prompts."""
        is_there = {"test": True, "validation": self.validation or self.validation_size, "train": self.train}
        return [split for split in ("test", "validation", "train") if is_there[split]]

    def data_problem(self) -> str | None:
        """Return "key: what is wrong. The remedy." if keys contradict each other."""
        if self.train is None and self.test is None:
            return "train: this key is required, unless the task has a `test` source and only measures. Add one."
        for key in ("validation_size", "limit") if self.train is None else ():
            if getattr(self, key) is not None:
                return f"{key}: it takes rows of `train`, which the task does not have. Remove it."
        for split in ("test", "validation"):
            if getattr(self, split) is not None and getattr(self, f"{split}_size") is not None:
                return f"{split}_size: it holds items out of `train`, but `{split}` is given. Remove one of them."
        if sum(size for size in (self.test_size, self.validation_size) if isinstance(size, float)) >= 1:
            return "validation_size: with `test_size` it makes 1 or more, so nothing is left to train on. Lower one."
        if self.template is not None and self.prompt is not None:
            return "template: it makes the prompt, but `prompt` is given. Remove `prompt`; write its column in braces."
        if self.template is not None and not (template_fields(self.template) or self.images or self.choices):
            return "template: it names no column, so all prompts would be equal. Write one in braces, as {question}."
        if self.answer_is and not self.choices:
            return "answer_is: it says how an answer names an option, but there are no `choices`. Name their column."
        sources = (self.train, self.test, self.validation, self.unlabelled)
        files = [source for source in sources if isinstance(source, str)]
        if self.sheet and not any(file.lower().endswith(WORKBOOKS) for file in files):
            return "sheet: no source is an .xlsx file. Remove it."
        if self.encoding and not any(suffix_of(Path(file)) in TEXT_FILES for file in files):
            return "encoding: no source is a CSV or JSON file. Remove it."
        return None

    def columns(self, opening: Opening, lists_are_references: bool) -> Columns:
        plain = self.model_dump(include=Columns.model_fields.keys() - {"filter"})
        conditions = {column: condition_of(given) for column, given in sorted(self.filter.items())}
        return Columns(**plain, opening=opening, filter=conditions, lists_are_references=lists_are_references)
