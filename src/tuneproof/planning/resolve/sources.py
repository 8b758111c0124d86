"""Finds the source of each of a task's splits, and pins a hub dataset to its commit, for building.py."""

from collections.abc import Iterator
from pathlib import Path

from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import Pipeline, Task
from tuneproof.data.cells import named
from tuneproof.data.columns import Columns, Opening
from tuneproof.data.formats.files import TEXT_FILES, WORKBOOKS, suffix_of
from tuneproof.data.formats.hub import pinned_commit
from tuneproof.data.formats.limits import check_file
from tuneproof.data.shapes.columns import TEXT_GRADERS, ColumnFinder
from tuneproof.data.sources import Generator, Source
from tuneproof.errors import InputError
from tuneproof.methods.spec import Run
from tuneproof.planning.resolve.library_environments import columns_of_rows
from tuneproof.planning.resolve.preparing import locate_function, prepared_file
from tuneproof.planning.resolve.resolver import Resolver
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime import software
from tuneproof.stages.freezing import SplitSource, open_source, prepared_role, source_role, source_table
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import HELD_OUT, DataFile, DataFolder, DataSource, Selection, Split
from tuneproof.tasks.graders.built_in import pools_references

READING_PACKAGES = {".parquet": ["pyarrow"], ".arrow": ["pyarrow"]} | {suffix: ["openpyxl"] for suffix in WORKBOOKS}
UNLABELLED: Split = "unlabelled"


def splits_by_task(
    pipeline: Pipeline, variants: Variants, resolver: Resolver
) -> Iterator[tuple[str, dict[str, SplitSource]]]:
    """Yield each task's name and its splits, in the order in which they claim their prompts.

    Beside the task's own, there are the held-out splits of `also_test`, and one for each run that has its own rows.
    """
    sources = {name: TaskSources(name, task, resolver) for name, task in pipeline.tasks.items()}
    for name, task in pipeline.tasks.items():
        splits = sources[name].held_out_splits(prefix="")
        for other in task.also_test or ():
            splits |= sources[other].held_out_splits(prefix=f"{other} ")
        held_out = {key: key for key in splits}
        if task.train:
            splits["train"] = sources[name].split_source("train", held_out)
        if task.unlabelled:
            splits[UNLABELLED] = sources[name].unlabelled(held_out, splits.get("train", splits["test"]))
        for run_name in [run for run in pipeline.trainings if name in pipeline.tasks_of(run)]:
            for run in variants[run_name].values():
                if isinstance(run, Run) and training_split(run) not in (*splits, "train"):
                    splits[training_split(run)] = sources[name].split_source("train", held_out, run_name, run)
        yield name, splits


def training_split(run: Run) -> str:
    """Return the key of the run's training data among its task's splits."""
    return run.model_dump_json(include={"train", "limit"}) if run.train or run.limit else "train"


class TaskSources:
    """Identifies the sources of one task. Splits that share a source prepare it, and hash its images, once."""

    def __init__(self, name: str, task: Task, resolver: Resolver) -> None:
        rows = TaskCode(name, task, resolver).environment_rows() if task.library else None
        if rows and task.has_rows_of_its_environment:
            with resolver.at(f"tasks.{name}.environment"):
                task = task.replace(**{split: str(file) for split, file in rows.own().items()})
        self._name, self._task, self._resolver, self._rows = name, task, resolver, rows
        opening: Opening = "first question" if task.environment else "last question" if task.tools else "last reply"
        self._columns = task.columns(opening, lists_are_references=task.grader_name in TEXT_GRADERS)
        self._images: dict[str, str] = {}
        self._prepared: dict[str, Path] = {}

    def held_out_splits(self, prefix: str) -> dict[str, SplitSource]:
        """Return the test split and any validation split, each under its name after the `prefix`."""
        splits = {f"{prefix}test": self.split_source("test", {})}
        if "validation" in self._task.splits:
            splits[f"{prefix}validation"] = self.split_source("validation", {"test": f"{prefix}test"})
        return splits

    def unlabelled(self, earlier: dict[str, str], labelled: SplitSource) -> SplitSource:
        """Return the prompts without answers. They are read as the `labelled` split is, but for its golds."""
        layout = labelled.layouts(decodes=False)[0]
        answer, choices = layout.answer, layout.choices or None  # Without golds, options could not be told as such.
        conditions = {name: each for name, each in self._columns.filter.items() if not named([name], [answer or ""])}
        columns = self._columns.replace(
            answer=answer, choices=choices, target=None, filter=conditions, is_unlabelled=True
        )
        return self.split_source(UNLABELLED, earlier, columns=columns)

    def split_source(
        self,
        split: Split,
        earlier: dict[str, str],
        name: str | None = None,
        run: Run | None = None,
        columns: Columns | None = None,
    ) -> SplitSource:
        """`earlier` names the splits that claim their prompts first. The `run` of that `name` has rows of its own."""
        task = self._task
        held_out = split in HELD_OUT and getattr(task, split) is None
        key = "train" if held_out else split
        table, given = (
            (f"runs.{name}", run.train) if run and run.train else (f"tasks.{self._name}", [getattr(task, key)])
        )
        sheet = task.sheet.get(key) if isinstance(task.sheet, dict) else task.sheet
        encoding = task.encoding.get(key) if isinstance(task.encoding, dict) else task.encoding
        identified = (_identify(table, key, source, sheet, encoding, self._resolver) for source in given)
        sources, paths = zip(*identified, strict=True)
        function = task.prepare.get(key) if isinstance(task.prepare, dict) else task.prepare
        prepared = [self._prepare(function, *located) for located in zip(sources, paths, strict=True)]
        columns = columns or self._columns
        if self._rows:
            are_its_own = self._rows.are_its_own and not (run and run.train)
            if not are_its_own:
                paths = tuple(map(self._opened, sources, paths, prepared))
                sources, prepared = tuple(DataFile(suffix=path.suffix) for path in paths), [None] * len(paths)
            columns = columns_of_rows(columns, are_its_own)
        limit = (run and run.limit) or {"train": task.limit, "test": task.test_limit}.get(split)
        selection = Selection(
            source=sources[0],
            mixed_with=sources[1:],
            columns=columns,
            held_out=held_out,
            held_out_size=getattr(task, f"{split}_size") if held_out else None,
            limit=limit,
            limits_prompts=bool(limit) and pools_references(task.grader_name),
            split_seed=task.split_seed if held_out or limit else 0,
            images=self._image_digest(sources[0], paths[0], prepared[0], columns) if task.images and paths[0] else None,
            group=task.group,
            near_duplicates=task.near_duplicates,
            software=software.own_versions([package for source in sources for package in _readers(source)]),
        )
        files = {source_role(index): path for index, path in enumerate(paths) if path}
        files |= {prepared_role(index): path for index, path in enumerate(prepared) if path}
        return SplitSource(selection, files, Label(task=self._name, run=name, split=split), earlier)

    def _image_digest(self, source: DataSource, path: Path, prepared: Path | None, columns: Columns) -> str:
        key = repr((source, path, prepared, columns))
        if key not in self._images:
            self._images[key] = _image_files(source, path, prepared, columns)
        return self._images[key]

    def _prepare(self, function: str | None, source: DataSource, path: Path | None) -> Path | None:
        if function is None:
            return None
        key = repr((function, source, path))
        if key not in self._prepared:
            with self._resolver.at(f"tasks.{self._name}.prepare"):
                code = locate_function(function, self._resolver.folder)
                table = source_table(source, path, ColumnFinder(Columns()).is_header)
                self._prepared[key] = prepared_file(code, table, str(path or source), self._task.time_limit)
        return self._prepared[key]

    def _opened(self, source: DataSource, path: Path | None, prepared: Path | None) -> Path:
        """Return a file of the source's rows, with the first observation of each one's episode added to its prompt."""
        assert self._rows
        examples = list(open_source(source, path, self._columns, str(path or source), prepared=prepared).examples())
        with self._resolver.at(f"tasks.{self._name}.environment"):
            return self._rows.opened(examples, path.stem if path else self._name)


def _readers(source: DataSource) -> list[str]:
    if isinstance(source, DataFile):
        return READING_PACKAGES.get(source.suffix, [])
    return ["reasoning-gym"] if isinstance(source, Generator) else ["datasets", "pyarrow"]


def _identify(
    table: str, key: str, source: Source, sheet: str | None, encoding: str | None, resolver: Resolver
) -> tuple[DataSource, Path | None]:
    if isinstance(source, Generator):
        return source, None
    if isinstance(source, str):
        path = resolver.user_file(f"{table}.{key}", source)
        with resolver.at(f"{table}.{key}"):
            check_file(path)
        suffix = suffix_of(path)
        sheet, encoding = sheet if suffix in WORKBOOKS else None, encoding if suffix in TEXT_FILES else None
        return DataFile(suffix=suffix, sheet=sheet, encoding=encoding), path
    folder, split = (resolver.folder / Path(source.dataset).expanduser()).resolve(), source.split or key
    with resolver.at(f"{table}.{key}"):
        if not folder.is_dir():
            return source.replace(split=split, revision=pinned_commit(source)), None
        if source.revision:
            raise InputError(f"{source} is a folder, which has no revisions. Remove `revision`.")
        if resolver.folder.is_relative_to(folder):
            raise InputError(f"{source} holds the pipeline file too. Give the dataset a folder of its own.")
    return DataFolder(config=source.config, split=split), folder


def _image_files(source: DataSource, path: Path, prepared: Path | None, columns: Columns) -> str:
    layout = open_source(source, path, columns, str(path), decodes=False, prepared=prepared)
    # Every row is read, because the layout collects the digests of the images on the way.
    if not sum(len(turn.images) for row in layout.examples() for turn in (*row.messages, *row.demonstration)):
        raise InputError(f"{path}: no row has an image. Name their column with `images = ...`, or remove that key.")
    assert layout.images
    return layout.images.content()
