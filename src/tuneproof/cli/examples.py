"""`tuneproof examples`: prints the examples that a data file is read as."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneproof.data.cells import template_fields
from tuneproof.data.columns import Columns
from tuneproof.data.example import Example, Message
from tuneproof.data.formats.files import open_table
from tuneproof.data.formats.prepared import read_prepared
from tuneproof.data.shapes.columns import ColumnFinder
from tuneproof.data.shapes.description import describe
from tuneproof.data.shapes.header import Header
from tuneproof.data.shapes.layout import ColumnLayout
from tuneproof.data.shapes.rows.answers import hold_labels
from tuneproof.data.shapes.rows.images import Images
from tuneproof.errors import InputError
from tuneproof.streams import harmless, print_json_lines


@contextmanager
def remedies_as_flags() -> Iterator[None]:
    """Reword a reader's remedy for a command that has no pipeline file: `prompt = ...` becomes `--prompt ...`."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"`(prompt|answer|prepare) = ", r"`--\1 ", str(error))) from None


@remedies_as_flags()
def show_examples(
    file: Path,
    prompt: str | None,
    answer: str | None,
    template: str | None,
    encoding: str | None = None,
    prepare: str | None = None,
) -> None:
    if template is not None and prompt is not None:
        raise InputError("--template makes the prompt, but --prompt is given. Remove one of them.")
    try:
        template_fields(template or "")
    except ValueError as error:
        raise InputError(f"--template: {error}.") from None
    columns = Columns(prompt=prompt, answer=answer, template=template, lists_are_references=True)
    layout = layout_of(file, columns, encoding, prepared_rows(file, prepare, encoding))
    if layout.answer and hold_labels(Header(layout.table, layout.source).values(layout.answer), layout.answer):
        layout = replace(layout, answer_lists_references=False)
    print_json_lines(map(_shown, examples := layout.examples()))
    description = describe(layout, is_read=True)
    # If the reader has left, as `head` does, only what the examples do not show is worth saying.
    if next(examples, None) is None or description.omissions:
        print(harmless(str(description)), file=sys.stderr)


def prepared_rows(file: Path, prepare: str | None, encoding: str | None) -> Path | None:
    """Run the function that --prepare names, if it is given, and return the file of its rows."""
    if prepare is None:
        return None
    from tuneproof.config.pipeline import Task  # These would slow the start of every other call.
    from tuneproof.planning.resolve.preparing import locate_function, prepared_file

    try:
        code = locate_function(prepare, Path.cwd())
    except InputError as error:
        raise InputError(f"--prepare: {error}") from None
    table = open_table(file, ColumnFinder(Columns()).is_header, encoding=encoding)
    return prepared_file(code, table, str(file), Task.model_fields["time_limit"].default)


def layout_of(file: Path, columns: Columns, encoding: str | None = None, prepared: Path | None = None) -> ColumnLayout:
    """Lay out a file for which there is no task yet, and so no `images` key to refuse a row's image by."""
    table = (
        read_prepared(prepared) if prepared else open_table(file, ColumnFinder(columns).is_header, encoding=encoding)
    )
    layout = ColumnFinder(columns).layout(table, str(file), Images(file.parent))
    return replace(layout, unread_media={kind: name for kind, name in layout.unread_media.items() if kind != "image"})


def _shown(example: Example) -> dict[str, Any]:
    extras = {
        "alternatives": example.alternatives,
        "target": example.target if example.target != example.answer else None,
        "demonstration": list(map(_shown_turn, example.demonstration)),
        "tools": example.tools,
        "choices": example.choices,
    }
    shown = {"messages": list(map(_shown_turn, example.messages)), "answer": example.answer}
    return shown | {key: value for key, value in extras.items() if value}


def _shown_turn(turn: Message) -> dict[str, Any]:
    return turn.as_chat() | ({} if turn.is_taught else {"weight": 0})
