"""Reads the cell that holds an answer: its text, the gold within it, or the several golds that it lists."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tuneproof.data.cells import as_text
from tuneproof.data.example import THOUGHT_END
from tuneproof.data.shapes.rows.packed import unpacked_python

INDENTED = re.compile(r"(?:[ \t]*+\r?\n)*+(?P<code>(?P<indent>\t[ \t]*| [ \t]+)\S.*)", re.DOTALL)
SQUAD_KEYS = {"text", "answer_start", "answer_end"}
LONGEST_LINE = 500
OPEN_BLOCK = re.compile(r"(?:\n[ \t]+\S[^\n]*|\)(?: *->[^\n]*)?:|\{)\Z")
"""A prompt that ends in an indented line, a function's signature or a brace is code that the reply goes on with."""
LABELS_COLUMN = re.compile(
    r"(?:(?<![a-z])tag|label|topic|genre|intent|aspect|emotion|keyword|keyphrase|item|span)s?$"
    r"|(?:categor|entit)(?:y|ies)$|(?<![a-z])class(?:es)?$",
    re.IGNORECASE,
)
REFERENCES_COLUMN = re.compile(r"(?:answers|aliases|references|refs)$", re.IGNORECASE)
LISTS_PER_LABEL = 1.25
"""Texts that stand in more different lists than this, on average, are labels that combine, and no references."""


def reply_text(value: Any, prompt: str = "") -> str:
    """Return a reply without the space around it, but for the indentation of code, which is a part of its meaning."""
    match = INDENTED.fullmatch(value.rstrip()) if isinstance(value, str) and value[:1].isspace() else None
    if match and (f"\n{match['indent']}" in match["code"] or OPEN_BLOCK.search(prompt.rstrip()[-LONGEST_LINE:])):
        return match["code"]
    return as_text(value)


def gold_in(text: str) -> str:
    """Return the gold within an answer. It follows any thought, and in GSM8K it is on a last line after ####."""
    if THOUGHT_END in text:
        text = text.rpartition(THOUGHT_END)[2].strip() or text
    last_line = text.rpartition("\n")[2]
    return last_line.removeprefix("#### ").strip() if last_line.startswith("#### ") else text


def are_labels(lists: Iterable[Sequence[str]], column: str | None) -> bool:
    """Tell whether each of a column's lists is one answer, a set of labels, and not several that are each right."""
    distinct = set(map(frozenset, lists))
    if REFERENCES_COLUMN.search(column or "") or all(len(labels) < 2 for labels in distinct):
        return False
    texts = [text for labels in distinct for text in labels]
    return bool(LABELS_COLUMN.search(column or "")) or len(texts) > LISTS_PER_LABEL * len(set(texts))


def hold_labels(cells: Iterable[Any], column: str | None) -> bool:
    """Tell whether these cells would be read as references, but are sets of labels."""
    cells = list(cells)
    is_plain = [isinstance(value, str) or (isinstance(value, list) and dict not in map(type, value)) for value in cells]
    lists = [[value] if isinstance(value, str) else references(value) or () for value in cells]
    return all(is_plain) and are_labels(lists, column)


def references(value: Any) -> tuple[str, ...] | None:
    """Return the distinct texts of a list of texts, or of SQuAD's or TriviaQA's answers, and None for anything else."""
    if isinstance(parsed := unpacked_python(value), str):
        return None
    match parsed:
        case {"text": list(texts)} if parsed.keys() <= SQUAD_KEYS:
            pass
        case {"value": first, "aliases": list(others)} | {"Value": first, "Aliases": list(others)}:
            texts = [first, *others]
        case [*spans] if spans and all(
            isinstance(span, dict) and {"text"} <= span.keys() <= SQUAD_KEYS for span in spans
        ):
            texts = [span["text"] for span in spans]
        case [*texts] if parsed is value:  # A list that is written as text is an answer as typed.
            pass
        case _:
            return None
    if not all(isinstance(text, str) for text in texts):
        return None
    return tuple(dict.fromkeys(filter(None, map(reply_text, texts))))
