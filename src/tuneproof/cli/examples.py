"""`tuneproof examples`: prints the examples that a data file is read as."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuneproof.data.columns import Columns
from tuneproof.data.example import Example
from tuneproof.data.formats.files import open_table
from tuneproof.data.rows.cells import template_fields
from tuneproof.data.rows.images import Images
from tuneproof.errors import InputError
from tuneproof.streams import print_json_lines


def show_examples(file: Path, prompt: str | None, answer: str | None, template: str | None) -> None:
    if template is not None and prompt is not None:
        raise InputError("--template makes the prompt, but --prompt is given. Remove one of them.")
    try:
        template_fields(template or "")
    except ValueError as error:
        raise InputError(f"--template: {error}.") from None
    print_json_lines(map(_shown, examples_in(file, Columns(prompt=prompt, answer=answer, template=template))))


def examples_in(file: Path, columns: Columns) -> Iterator[Example]:
    return columns.layout(open_table(file, columns.is_header), str(file), Images(file.parent)).examples()


def _shown(example: Example) -> dict[str, Any]:
    extras = {
        "target": example.target if example.target != example.answer else None,
        "demonstration": [message.as_chat() for message in example.demonstration],
        "tools": example.tools,
        "choices": example.choices,
    }
    shown = {"messages": [message.as_chat() for message in example.messages], "answer": example.answer}
    return shown | {key: value for key, value in extras.items() if value}
