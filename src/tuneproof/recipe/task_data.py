"""The keys of a task's table that say what its examples are, and the data recipes that they make."""

from pathlib import Path
from typing import Annotated, Any, get_args
from weakref import WeakKeyDictionary

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from tuneproof.errors import InputError
from tuneproof.recipe import environment
from tuneproof.recipe.data_recipe import DataFile, DataFolder, DataSource, Split
from tuneproof.recipe.resolver import Resolver
from tuneproof.recipe.settings import Count, Name, Settings
from tuneproof.recipe.sources import open_source
from tuneproof.storage import file_digest
from tuneproof.tasks.columns import Columns, Opening
from tuneproof.tasks.data.cells import template_fields
from tuneproof.tasks.data.choices import GoldForm
from tuneproof.tasks.data.filters import Condition
from tuneproof.tasks.data.hub import Dataset, folder_content, pinned_commit
from tuneproof.tasks.data.limits import check_file
from tuneproof.tasks.generators import Generator
from tuneproof.tasks.readers import WORKBOOKS

READING_PACKAGES = {".parquet": ["pyarrow"], ".arrow": ["pyarrow"]} | {suffix: ["openpyxl"] for suffix in WORKBOOKS}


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
    is_list = isinstance(given, list) and len(given) > 1 and all(isinstance(one, str) and one for one in given)
    if not (is_list or (isinstance(given, str) and given)):
        raise ValueError("Name the column that lists the options, or a column for each option")
    return given


Source = Annotated[
    Annotated[Name, Tag("<file>")] | Annotated[Generator, Tag("<generator>")] | Annotated[Dataset, Tag("<dataset>")],
    Discriminator(_kind),
]
SOURCE_TABLES: dict[str, Any] = {"<file>": Generator, "<generator>": Generator, "<dataset>": Dataset}
"""By the tag that pydantic puts in an error's location, the table whose keys are valid there."""
Template = Annotated[Name, AfterValidator(_template)]


def _sheets(value: Any) -> Any:
    is_table = isinstance(value, dict) and value.keys() <= set(get_args(Split))
    if not all(name and isinstance(name, str) for name in (value.values() if is_table else [value])):
        raise ValueError("Give a sheet's name, or a table of names under train, validation and test")
    return value


class TaskData(Settings):
    train: Source
    test: Source | None = None
    """Left out, the test items are held out of `train`."""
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
        """In the order in which they claim their prompts."""
        return ["test", "validation", "train"] if self.validation or self.validation_size else ["test", "train"]

    def data_problem(self) -> str | None:
        """Keys that contradict each other, as "key: what is wrong. The remedy."."""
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


_identified: WeakKeyDictionary[Resolver, dict[Any, tuple[DataSource, Path | None, str | None]]] = WeakKeyDictionary()
"""Splits that share a source hash it once."""


def data_fields(
    name: str, task: TaskData, split: Split, opening: Opening, resolver: Resolver
) -> tuple[dict[str, Any], Path | None]:
    """The fields of a split's recipe, all but `code` and `without`, and its source's path."""
    held_out = getattr(task, split) is None
    key, columns = "train" if held_out else split, task.columns(opening)
    known = _identified.setdefault(resolver, {})
    if (name, key) not in known:
        source, path = _identify(f"tasks.{name}", task, key, resolver)
        known[name, key] = source, path, _image_files(source, path, columns) if task.images and path else None
    source, path, images = known[name, key]
    limit = {"train": task.limit, "test": task.test_limit}.get(split)
    if isinstance(source, DataFile):
        packages = READING_PACKAGES.get(source.suffix, [])
    else:
        packages = ["reasoning-gym"] if isinstance(source, Generator) else ["datasets", "pyarrow"]
    return {
        "source": source,
        "columns": columns,
        "held_out": held_out,
        "held_out_size": getattr(task, f"{split}_size") if held_out else None,
        "limit": limit,
        "split_seed": task.split_seed if held_out or limit else 0,
        "images": images,
        "shares_source": split != "test" and key == "train" and task.test is None,
        "software": environment.versions(packages),
    }, path


def _identify(table: str, task: TaskData, key: str, resolver: Resolver) -> tuple[DataSource, Path | None]:
    source = getattr(task, key)
    if isinstance(source, Generator):
        return source, None
    if isinstance(source, str):
        path = resolver.user_file(f"{table}.{key}", source)
        with resolver.at(f"{table}.{key}"):
            check_file(path)
        suffix = path.suffix.lower()
        sheet = task.sheet.get(key) if isinstance(task.sheet, dict) else task.sheet
        return DataFile(suffix=suffix, content=file_digest(path), sheet=sheet if suffix in WORKBOOKS else None), path
    folder, split = (resolver.folder / Path(source.dataset).expanduser()).resolve(), source.split or key
    with resolver.at(f"{table}.{key}"):
        if not folder.is_dir():
            return source.model_copy(update={"split": split, "revision": pinned_commit(source)}), None
        if source.revision:
            raise InputError(f"{source} is a folder, which has no revisions. Remove `revision`.")
        if resolver.folder.is_relative_to(folder):
            raise InputError(f"{source} holds the pipeline file too. Give the dataset a folder of its own.")
    return DataFolder(content=folder_content(folder), config=source.config, split=split), folder


def _image_files(source: DataSource, path: Path, columns: Columns) -> str:
    layout = open_source(source, path, columns, str(path), decodes=False)
    shown = {any(turn.images for turn in (*one.messages, *one.demonstration)) for one in layout.examples()}
    if True not in shown:
        raise InputError(f"{path}: no row has an image. Name their column with `images = ...`, or remove that key.")
    assert layout.images
    return layout.images.content()
