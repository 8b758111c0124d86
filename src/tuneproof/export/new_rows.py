"""Makes a run's prompts of rows that have no answer, for `predict`.

Nothing is detected in the new file. Its columns play the parts that they played in the rows that the run was scored on.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tuneproof.config.loading import load_pipeline
from tuneproof.data.cells import cell, named, template_fields
from tuneproof.data.columns import Columns
from tuneproof.data.example import Example, read_examples
from tuneproof.data.formats.table import DECODER, Match, Row, Rows, Table
from tuneproof.data.shapes.columns import ColumnFinder
from tuneproof.data.shapes.description import columns_by_part
from tuneproof.data.shapes.header import Header
from tuneproof.data.shapes.layout import ColumnLayout
from tuneproof.data.shapes.rows.images import Images
from tuneproof.data.shapes.totals import without_total
from tuneproof.errors import InputError
from tuneproof.export.stored_run import StoredRun
from tuneproof.planning.resolve.preparing import locate_function, prepared
from tuneproof.planning.resolve.resolver import Resolver
from tuneproof.planning.resolve.sources import TaskSources
from tuneproof.records.files import stored_recipe
from tuneproof.stages.freezing import source_table
from tuneproof.tasks.user.code import UserCode

PARTS_OF_A_PROMPT = ("prompt", "system message", "earlier turns", "options", "tools", "images")


class Preparation(NamedTuple):
    """A `prepare` function, with what it needs to run on rows that have no answer."""

    code: UserCode
    time_limit: float
    columns: list[str]
    """Those of the rows that it was written for, if they are known."""
    stand_in: Row
    """The cells of which it makes the answer and nothing of the prompt. A row that lacks them borrows them."""

    def rows(self, rows: Rows, source: str) -> Iterator[tuple[str, Row | None]]:
        def completed(row: Row) -> Row:
            row = _spelt_as(self.columns, row)
            return row | {name: value for name, value in self.stand_in.items() if _is_blank(row.get(name))}

        filled = ((place, completed(row)) for place, row in rows)
        for place, text in prepared(self.code, filled, source, self.time_limit):
            yield place, None if text is None else DECODER.decode(text)


class RowReader:
    """Reads new rows as the run's task read its own. Without a `preparation`, that of its pipeline file is taken."""

    def __init__(self, run: StoredRun, preparation: Preparation | None) -> None:
        if not (data := run.data()):
            raise InputError(f"{run.result.entry.label}: its test items are not on this machine. Run the pipeline.")
        scored, columns = read_examples(data), Columns.model_validate(stored_recipe(data)["columns"])
        if columns.opening == "first question" or run.recipe.get("prompting", {}).get("target"):
            why = "its task is played in turns with an environment or a target, so a row has no one reply"
            raise InputError(f"{run.result.entry.label}: {why}. Use `tuneproof chat --history`.")
        table = Table(lambda: ((example.place, example.row) for example in scored), is_ragged=True)
        self._layout = layout = ColumnFinder(columns).layout(table, "the test items", Images(None))
        header = Header(table, layout.source)
        parts = columns_by_part(layout, header)
        self._asked = [name for name in (*parts["prompt"], *parts["images"]) if name != layout.context]
        """A row in which all of these are blank has no prompt."""
        own = [(run.recipe.get("prompt") or {}).get(key) or "" for key in ("template", "prefill")]
        used = [name for part in PARTS_OF_A_PROMPT for name in parts[part]]
        used += header.all_of(field for template in own for field in template_fields(template))
        outermost = {name: name if name in header.names else name.partition(".")[0] for name in used}
        self._columns = list(dict.fromkeys(outermost.values()))
        self._needed = [
            column
            for name, column in outermost.items()
            if (name in (*parts["prompt"], *parts["images"]) and name != layout.input)
            or not any(_is_blank(cell(row, name)) for row in header.sample)
        ]
        self._preparation = preparation or _preparation_of(run, layout, scored)

    def is_header(self, cells: list[str]) -> Match:
        if self._preparation and not self._preparation.columns:
            return ColumnFinder(Columns()).is_header(cells)
        wanted = self._preparation.columns if self._preparation else self._columns
        return Match.NAMED if named(wanted, cells) else Match.NONE

    def examples(self, table: Table, path: Path, images: Path) -> Iterator[Example | None]:
        """Yield each row's example, or None if it has no prompt. Its images are copied to the folder `images`."""
        layout = replace(self._layout, table=table, source=str(path), target=None, is_unlabelled=True)
        if layout.choices:  # An answer that names no option would be refused.
            layout = replace(layout, answer=None)
        elif layout.prompt_holds_turns:
            layout = replace(layout, answer=layout.answer or "the answer")
        if layout.images:
            layout = replace(layout, images=(copied := Images(path.parent)))
            copied.copy_to = images
            images.mkdir()
        rows: Iterable[tuple[str, Row | None]] = without_total(table)
        if self._preparation:
            rows = self._preparation.rows(without_total(table), str(path))
        found: Row = {}
        for place, row in rows:
            found |= (row := _spelt_as(self._columns, row or {}))
            if not row or (self._asked and all(_is_blank(cell(row, name)) for name in self._asked)):
                yield None
            else:
                yield _unanswered(layout, place, row)
        yield from [None] * len(table.left_out)  # A row of totals, which is the last.
        if found and (missing := [name for name in self._needed if name not in found]):
            after = "after `prepare`, " if self._preparation else ""
            raise InputError(
                f"{path}: {after}it has no column {missing[0]!r}, of which the run's prompts are made, but only "
                f"{list(found)[:20]}. Add or rename that column."
            )


def _unanswered(layout: ColumnLayout, place: str, row: Row) -> Example:
    if layout.prompt_holds_turns and layout.answer and _is_blank(cell(row, layout.answer)):
        # Without an answer, the last tool call of a conversation would be taken for one, and cut off with its result.
        return layout.example(place, row | {layout.answer: "?"}).without_gold().replace(row=row)
    return layout.example(place, row).without_gold()


def _is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _spelt_as(names: list[str], row: Row) -> Row:
    """Return the row with those of these columns too that it has in another letter case."""
    return row | {name: row[other] for name in names if name not in row for other in named([name], row)}


def _preparation_of(run: StoredRun, layout: ColumnLayout, scored: Iterable[Example]) -> Preparation | None:
    """Return the task's `prepare`, which no recipe names, once it has made the scored prompts again."""
    label, file = run.result.entry.label, run.pipeline_file()
    pipeline = load_pipeline(file)[0] if file else None
    if not (file and pipeline and (task := pipeline.tasks.get(label.task))):
        raise InputError(
            f"{label}: this needs the pipeline file that has its task, to tell whether the rows went through "
            "`prepare`, and that has moved or changed. Restore it, or run the pipeline again."
        )
    split = label.split or pipeline.evaluate_on
    key = split if getattr(task, split) else "train"
    if not (function := task.prepare.get(key) if isinstance(task.prepare, dict) else task.prepare):
        return None
    resolver = Resolver(file, relative_to=pipeline.relative_to)
    source = TaskSources(label.task, task, resolver).split_source(split, {})
    table = source_table(source.selection.source, source.path, ColumnFinder(Columns()).is_header)
    bare = Preparation(locate_function(function, resolver.folder), task.time_limit, table.names or [], {})
    layout = replace(layout, images=layout.images and Images(source.path and source.path.parent, decodes=False))

    def examples(rows: Rows) -> Iterator[tuple[str, Example]]:
        for place, row in bare.rows(rows, source.name):
            with suppress(InputError):  # The task's `filter` may leave such a row out.
                yield from [(place, layout.example(place, row))] if row else []

    prompts = {place: example.prompt_id for place, example in examples(without_total(table))}
    made = set(prompts.values())
    if lost := next((example for example in scored if example.prompt_id not in made), None):
        raise InputError(
            f"{label}: {function} no longer makes of {source.name} the prompt that was scored at {lost.place}. Run "
            "the pipeline again, or name the function that the run should get with --prepare."
        )
    return bare._replace(stand_in=_answer_cells((row for place, row in table.rows() if place in prompts), examples))


def _answer_cells(rows: Iterator[Row], examples: Callable[[Rows], Iterator[tuple[str, Example]]]) -> Row:
    """Return the first row's cells in which another row's value changes the answer, and leaves the prompt alone."""
    first, others, cells = next(rows), Row(), Row()
    for row in rows:
        others = {name: value for name, value in row.items() if value != first.get(name)} | others
    ((_, usual),) = examples(iter([("a row", first)]))
    for name, value in others.items():
        with suppress(InputError):
            for _, changed in examples(iter([("a row", first | {name: value})])):
                if changed.prompt_id == usual.prompt_id and changed.supervised_turns != usual.supervised_turns:
                    cells[name] = first.get(name)
    return cells
