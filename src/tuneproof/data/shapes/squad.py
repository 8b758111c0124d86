"""Unfolds SQuAD's own files, where articles hold paragraphs and those hold questions, for `ColumnFinder`."""

from dataclasses import replace
from typing import Any

from tuneproof.data.formats.table import Row, Rows, Table
from tuneproof.data.shapes.header import Header
from tuneproof.errors import InputError


def one_row_a_question(header: Header) -> Table | None:
    """Return a table whose rows have the fields of a question, its paragraph and its article, or else None."""
    if not header.first_of(["paragraphs.0.qas.0.question", "qas.0.question"]):
        return None

    def rows() -> Rows:
        for place, article in header.table.rows():
            where = f"{header.source}, {place}"
            paragraphs = _unfolded(article, "paragraphs", where) if "paragraphs" in article else [article]
            questions = (question for paragraph in paragraphs for question in _unfolded(paragraph, "qas", where))
            for number, question in enumerate(questions, start=1):
                yield f"{place}, question {number}", question

    return replace(header.table, rows=rows, is_ragged=True)


def _unfolded(row: Row, key: str, where: str) -> list[Row]:
    inner: Any = row.get(key)
    if not (isinstance(inner, list) and all(isinstance(item, dict) for item in inner)):
        raise InputError(f"{where}: {key!r} is not a list of objects, as it is in SQuAD. Correct it.")
    outer = {name: value for name, value in row.items() if name != key}
    return [outer | item for item in inner]
