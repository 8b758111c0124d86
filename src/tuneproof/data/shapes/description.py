"""Says how a source is read, for the commands and for planning: its shape, its columns' parts, and what is unused."""

import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tuneproof.data.cells import cell, named
from tuneproof.data.shapes import known
from tuneproof.data.shapes.header import Header
from tuneproof.data.shapes.layout import ColumnLayout, Template
from tuneproof.data.shapes.rows.answers import references
from tuneproof.data.shapes.rows.choices import option_series
from tuneproof.data.shapes.rows.dialects import as_turns
from tuneproof.data.shapes.rows.preferences import CHOSEN, REJECTED
from tuneproof.data.shapes.rows.turns import differs_from_the_reply, final_reply, tool_schemas
from tuneproof.data.sketches import ANY_SHAPE, lookup, sketch

MOST_LISTED, FEWEST_ALIKE = 30, 10
VERDICTS = {"accept", "accepted", "reject", "rejected", "ignore", "ignored", "skip", "skipped"}
SYSTEM_COLUMNS = ("system", *known.SYSTEM_PROMPTS)
IN_PROMPT = "To show it to the model, put it in a `template`."
UNNAMED = "It is read by itself only in a known shape, and without `prompt` or `template`."
REMEDIES = {
    **dict.fromkeys([*known.CONTEXTS, *known.PROMPTS, "contexts", "documents", "paragraph", "story"], IN_PROMPT),
    **dict.fromkeys(SYSTEM_COLUMNS, f"{UNNAMED} `system` sets one system message for all rows."),
    **dict.fromkeys(["history", "messages", *known.SHAREGPT], f"{UNNAMED} Put all turns in one column."),
    **dict.fromkeys(known.OPTIONS, "To list these options in the prompt, name the column as `choices`."),
    **dict.fromkeys(known.REASONING, 'To teach it, write a `target`, such as "<think>{COLUMN}</think>{ANSWER}".'),
    **dict.fromkeys(known.TOOLS, "Tools need function schemas, each with a `name` and `parameters`."),
    **dict.fromkeys(known.MEDIA["image"], "To show images to the model, set `images = true`."),
    **dict.fromkeys(["image_path", "image_file", "img"], 'To show images to the model, set `images = "COLUMN"`.'),
    **dict.fromkeys([*known.MEDIA["audio"], *known.MEDIA["video"]], "Models are given only text and images."),
}
"""An unused column of one of these names is likely to matter, so it gets a warning."""


class Description(NamedTuple):
    source: str
    shape: str
    parts: list[str]
    unused: list[str]
    left_out: list[str]
    """Each of these says which rows are no examples, for one reason."""
    warnings: list[str]

    @property
    def omissions(self) -> list[str]:
        """Return a line for each thing that the examples themselves do not show."""
        return [
            *([f"unused: {_listed(self.unused)}"] if self.unused else []),
            *(f"left out: {rows}" for rows in self.left_out),
            *(f"warning: {warning}" for warning in self.warnings),
        ]

    def __str__(self) -> str:
        return "\n  ".join([f"{self.source} is read as {self.shape}.", "; ".join(self.parts), *self.omissions])


def describe(layout: ColumnLayout, is_read: bool = False) -> Description:
    """Unless the layout `is_read` already, this reads it, to find the rows left out."""
    if not is_read and layout.may_leave_out:
        deque(layout.rows(), maxlen=0)
    header = Header(layout.table, layout.source)
    parts = {part: columns for part, columns in columns_by_part(layout, header).items() if columns}
    unused = unused_columns(layout, header)
    details = [f"{part}: {_listed(columns)}" for part, columns in parts.items()]
    if not layout.answer:
        ends_in_reply = layout.holds_both or (layout.prompt_holds_turns and _has_replies(layout, header))
        details.insert(1, f"answer: the last reply in {layout.prompt}" if ends_in_reply else "answer: none")
    elif not layout.choices and (structures := _structures(header, layout.answer)):
        are_golds = layout.answer_lists_references and any(map(references, structures))
        details[list(parts).index("answer")] += ", any of whose texts is right" if are_golds else ", as JSON text"
    left_out = []
    for reason, count in Counter(layout.table.left_out.values()).items():
        first = next(place for place, its_reason in layout.table.left_out.items() if its_reason == reason)
        left_out.append(f"{first}{f' and {count - 1} more' if count > 1 else ''}, {reason}")
    shape = f"{layout.shape}, after `prepare`" if layout.table.is_prepared else layout.shape
    beside = [f"{key} (beside the rows)" for key in sorted(layout.table.beside)]
    return Description(
        layout.source, shape, details, unused + beside, left_out, list(_warnings(layout, header, unused))
    )


def cautions(layout: ColumnLayout) -> tuple[str, ...]:
    """Return what even someone who only runs a pipeline must be told of a source. All its rows have been read."""
    description = describe(layout, is_read=True)
    notes = [f"left out {rows}." for rows in description.left_out] + description.warnings
    if layout.answer and layout.answer_lists_references:
        answers = Header(layout.table, layout.source).values(layout.answer)
        if any(isinstance(answer, list) and len(references(answer) or ()) > 1 for answer in answers):
            notes.append(f"any one text of a list in {layout.answer!r} is right. For sets, grade with `labels`.")
    return tuple(notes)


def unused_columns(layout: ColumnLayout, header: Header) -> list[str]:
    columns = [column for part in columns_by_part(layout, header).values() for column in part]
    used = {column if column in header.names else column.partition(".")[0] for column in columns}
    return [name for name in header.names if name not in used]


def prompt_columns(layout: ColumnLayout) -> list[str]:
    return list(filter(None, [layout.context, *_columns(layout.prompt), layout.input]))


def columns_by_part(layout: ColumnLayout, header: Header) -> dict[str, list[str]]:
    has_tools = layout.tools and any(map(tool_schemas, header.values(layout.tools)))
    rejected = header.first_of(REJECTED)
    chosen = header.first_of(CHOSEN) if rejected else None
    parts: dict[str, Sequence[str | None]] = {
        "prompt": prompt_columns(layout),
        "answer": [layout.answer],
        "target": _columns(layout.target),
        "system message": [layout.system_column if layout.system is None else None],
        "earlier turns": [layout.history],
        "options": [layout.choices] if isinstance(layout.choices, str) else list(layout.choices),
        "tools": [layout.tools if has_tools else None],
        "images": [layout.image_column],
        "chosen reply, for DPO": [chosen if chosen not in (layout.answer, layout.prompt) else None],
        "rejected reply, for DPO": [rejected],
        "rating of the reply": [layout.rating],
        "filter": [column for column, _ in layout.conditions],
    }
    return {part: list(dict.fromkeys(filter(None, columns))) for part, columns in parts.items()}


def _warnings(layout: ColumnLayout, header: Header, unused: list[str]) -> Iterator[str]:
    answer = layout.answer or "answer"
    for name, remedy in REMEDIES.items():
        for column in named([name], unused):
            # Beside a conversation, or in Alpaca's `text`, a second prompt is a copy.
            is_copy = remedy == IN_PROMPT and name in known.PROMPTS and layout.shape != known.NAMED.name
            is_replaced = layout.system is not None and name in SYSTEM_COLUMNS
            if not (is_copy or is_replaced) and header.values(column):
                yield f"the column {column!r} is not used. {remedy.replace('COLUMN', column).replace('ANSWER', answer)}"
    if not layout.choices and (series := option_series(unused)) and not _are_shown(layout, header, series):
        remedy = f"If they are options, set `choices = {json.dumps(series)}`."
        yield f"the columns {_listed(list(series))} are not used. {remedy}"
    if layout.answer and named([known.LABEL, known.CATEGORY], [layout.answer]):
        for column in header.all_of(CHOSEN):
            yield f'{layout.answer!r} is the answer. To grade by the chosen reply, set `answer = "{column}"`.'
    may_replace = layout.answer and layout.prompt_holds_turns and not layout.target
    if may_replace and differs_from_the_reply(header.sample, str(layout.prompt), answer):
        remedy = f'To teach the reply and grade by it, set `answer = "{layout.prompt}"`.'
        yield f"{layout.answer!r} takes the place of the last reply in {layout.prompt!r}. {remedy}"
    for column in prompt_columns(layout):
        if structures := _structures(header, column):
            field = next(iter(structures[0])) if isinstance(structures[0], dict) else 0
            yield f"{column!r} holds lists or objects, which are read as JSON text. '{column}.{field}' names a part."
    for column in [] if layout.prompt_holds_turns else prompt_columns(layout):
        if any(isinstance(value, str) and as_turns(value) for value in header.values(column)):
            remedy = "If they are the conversation to go on with, call that column `messages`."
            yield f"{column!r} holds turns, which the model reads as one text. {remedy}"
    yield from _about_the_result(layout, header, unused)


def _about_the_result(layout: ColumnLayout, header: Header, unused: list[str]) -> Iterator[str]:
    for column in unused:
        if not named(known.TOOLS, [column]) and any(tool_schemas(row.get(column)) for row in header.sample):
            lines = sketch({"messages": lookup(next(iter(prompt_columns(layout)), "PROMPT")), "tools": lookup(column)})
            yield f"{column!r} holds tool schemas, which are read only from a column called `tools`. {lines}"
    for column in verdict_columns(header, unused):
        yield f"{column!r} is not used. If it is a verdict on each row, keep the good ones with `filter`."
    if not layout.answer:
        if unused and not (layout.is_unlabelled or layout.holds_both or layout.target or _has_replies(layout, header)):
            yield f"no answer is found. If there is one, name its column with `answer = ...`. {ANY_SHAPE}"
        return
    if not layout.prompt_holds_turns and layout.answer in prompt_columns(layout):
        yield f"the answer, {layout.answer!r}, is in the prompt. A pipeline is refused if copying it would score."
    first = cell(header.sample[0], layout.answer)
    if len(header.sample) >= FEWEST_ALIKE and all(cell(row, layout.answer) == first for _, row in layout.table.rows()):
        yield f"{layout.answer!r} is {str(first)[:60]!r} in every row. If that is no answer, name another column."


def verdict_columns(header: Header, among: list[str]) -> list[str]:
    """Return the columns that say nothing but whether each row was accepted."""
    words = {name: {str(row.get(name) or "").casefold() for row in header.sample} - {""} for name in among}
    return [name for name, found in words.items() if found and found <= VERDICTS]


def _are_shown(layout: ColumnLayout, header: Header, columns: Sequence[str]) -> bool:
    """Tell whether most prompts hold these columns' values already, as a sum holds its terms."""
    shown = 0
    for row in header.sample:
        prompt = " ".join(str(cell(row, part)) for part in (*_columns(layout.prompt), layout.input) if part)
        shown += all(str(row.get(column) or "").strip() in prompt for column in columns)
    return shown > len(header.sample) / 2


def _structures(header: Header, column: str) -> list[Any]:
    """Return some of the column's lists and objects, unless they are turns."""
    structures = [value for value in header.values(column) if isinstance(value, list | dict)]
    return [] if any(map(as_turns, structures)) else structures


def _has_replies(layout: ColumnLayout, header: Header) -> bool:
    return layout.prompt_holds_turns and any(map(final_reply, header.values(str(layout.prompt))))


def _columns(part: str | Template | None) -> list[str | None]:
    return list(part.columns.values()) if isinstance(part, Template) else [part]


def _listed(columns: list[str]) -> str:
    more = f" and {len(columns) - MOST_LISTED} more" if len(columns) > MOST_LISTED else ""
    return ", ".join(columns[:MOST_LISTED]) + more
