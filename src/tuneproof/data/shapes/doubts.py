"""Refuses a reading that may well be wrong, whatever the shape, and says how to settle it. `ColumnFinder` calls this.

Each check looks at the first rows of the result. None guesses another reading: the user names a column or a filter,
or writes the `prepare` function that the message shows.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from tuneproof.data.cells import cell, named
from tuneproof.data.shapes import known
from tuneproof.data.shapes.description import prompt_columns, unused_columns, verdict_columns
from tuneproof.data.shapes.header import EMPTY, Header
from tuneproof.data.shapes.layout import ColumnLayout
from tuneproof.data.shapes.rows.dialects import as_turns
from tuneproof.data.shapes.rows.packed import unpacked_python
from tuneproof.data.shapes.rows.turns import tool_schemas
from tuneproof.data.sketches import lookup, sketch
from tuneproof.errors import InputError

ANSWER_WORDS = {*known.REPLIES, "answers", "reply", "assistant", "truth", "gold", "reference", "ideal", "expected"}
BOOKKEEPING = {"id", "idx", "index", "unnamed", "no", "number", "time", "date", "at", "split"}
"""A column with one of these words in its name is no answer, as "response_time" is none."""
ORIGINS = {"source", "url", "author", "timestamp", "created", "uuid"}
FEWEST_ROWS = 3


def refuse_doubts(layout: ColumnLayout, header: Header, is_answer_named: bool) -> None:
    unused = [column for column in unused_columns(layout, header) if _filled(header, column)]
    doubts = [*_about_the_prompt(layout, header)]
    if layout.answer:
        doubts += _about_verdicts(layout, header, unused, is_answer_named)
        doubts += _about_scores(layout, header, layout.answer)
        doubts += _about_tags(layout, header, layout.answer)
        doubts += [] if is_answer_named else _about_rival_answers(layout, layout.answer, unused)
    if doubts:
        raise InputError(f"{layout.source}: {doubts[0]}")


def _about_the_prompt(layout: ColumnLayout, header: Header) -> Iterator[str]:
    if not isinstance(column := layout.prompt, str) or layout.input:
        return
    first = next(iter(_filled(header, column)), None)
    answer = {"answer": lookup(layout.answer)} if layout.answer else {}
    if _is_texts(first):
        if layout.answer and any(map(_is_texts, _filled(header, layout.answer))):
            answer = {"answer": _joined(layout.answer)}
        fields = {"prompt": _joined(column)} | answer
        yield f"{column!r} holds lists of texts, and a prompt is one text or a list of turns. {sketch(fields)}"
    elif isinstance(first, list) and isinstance(first[0], list) and as_turns(first[0]):
        fields = {"messages": f"{lookup(column)}[0]"} | answer
        for name in header.names:
            if any(map(tool_schemas, _filled(header, name))):
                fields["tools"] = lookup(name)
        yield f"{column!r} holds lists of conversations, and a prompt is one conversation. {sketch(fields)}"


def _about_verdicts(layout: ColumnLayout, header: Header, unused: list[str], is_answer_named: bool) -> Iterator[str]:
    """Annotation tools such as Prodigy keep the annotator's accept or reject in a column called `answer`."""
    labels = [name for name in unused if not name.startswith("_") and not BOOKKEEPING & _words(name)]
    for column in verdict_columns(header, named(["answer"], header.names)):
        if column in unused:
            answer, remedy = str(layout.answer), f'Keep the accepted rows with `filter = {{ {column} = "accept" }}`.'
        elif column == layout.answer and labels and not is_answer_named:
            answer, remedy = labels[0], f'If it is what the model is to tell, set `answer = "{column}"`.'
        else:
            continue
        fields = {"prompt": _prompt_of(layout), "answer": lookup(answer)}
        advice = sketch(fields, only_if=f'{lookup(column)} == "accept"', opening="Or say")
        yield f"{column!r} looks like an annotator's verdict on each row, and not like its answer. {remedy} {advice}"


def _about_scores(layout: ColumnLayout, header: Header, column: str) -> Iterator[str]:
    answers, first = _filled(header, column), f"scores = {lookup(column)}"
    if layout.table.is_spreadsheet:
        answers, first = list(map(unpacked_python, answers)), f"import ast; scores = ast.literal_eval({lookup(column)})"
    if answers and all(_are_scores(answer, column) for answer in answers):
        fields = {"question": _prompt_of(layout), "choices": "list(scores)", "answer": "max(scores, key=scores.get)"}
        yield (
            f"{column!r} seems to give each option a score, and the model would be asked to write these scores. If "
            f"it should, let `prepare` give their `json.dumps`. {sketch(fields, first, opening='Otherwise say')}"
        )


def _about_tags(layout: ColumnLayout, header: Header, column: str) -> Iterator[str]:
    """A list with an item for each word of the input is one answer, and not several that are each right."""
    rows = [row for row in header.sample if cell(row, column) not in EMPTY]
    answers = [cell(row, column) for row in rows]
    if not (layout.answer_lists_references and all(map(_is_texts, answers)) and any(map(len, answers))):
        return
    lengths, has_repeats = list(map(len, answers)), any(len(set(answer)) < len(answer) for answer in answers)
    for name in dict.fromkeys([*prompt_columns(layout), *header.names]):
        inputs = [cell(row, name) for row in rows]
        if all(map(_is_texts, inputs)):
            is_input = name != column and (name in prompt_columns(layout) or bool(named(["tokens", "words"], [name])))
            prompt, words = _joined(name), inputs
        else:
            is_input = name in prompt_columns(layout) and len(rows) >= FEWEST_ROWS and has_repeats
            prompt, words = lookup(name), [str(text).split() for text in inputs]
        if is_input and max(lengths) > 1 and list(map(len, words)) == lengths:
            yield (
                f"{column!r} holds lists of texts, with one for each item of {name!r}. They would be read as answers "
                f"of which any one is right. {sketch({'prompt': prompt, 'answer': _joined(column)})}"
            )


def _about_rival_answers(layout: ColumnLayout, answer: str, unused: list[str]) -> Iterator[str]:
    """A label or a category is the answer in a classification task, but is metadata beside a reply."""
    if not named([known.LABEL, known.CATEGORY], [answer]) or layout.choices:
        return
    others = [name for name in unused if not BOOKKEEPING & _words(name)]
    rivals = [name for name in others if ANSWER_WORDS & _words(name)]
    if named([known.CATEGORY], [answer]) and not named(["text"], prompt_columns(layout)):
        # A question's answer may go by any name, in any language.
        rivals = rivals or [name for name in others if not ORIGINS & _words(name)]
    if rivals:
        yield f"any of {[answer, *rivals]} could be the answer. Choose one with `answer = ...`."


def _filled(header: Header, column: str) -> list[Any]:
    return [value for row in header.sample if (value := cell(row, column)) not in EMPTY]


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _are_scores(value: Any, column: str) -> bool:
    scores = list(value.values()) if isinstance(value, dict) else []
    if len(scores) < 2 or not all(isinstance(score, int | float) and 0 <= score <= 1 for score in scores):
        return False
    return math.isclose(sum(scores), 1, abs_tol=0.01) or ("score" in column.casefold() and 1 in scores)


def _words(name: str) -> set[str]:
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _prompt_of(layout: ColumnLayout) -> str:
    return ' + "\\n" + '.join(map(lookup, prompt_columns(layout))) or "..."


def _joined(column: str) -> str:
    return f'" ".join({lookup(column)})'
