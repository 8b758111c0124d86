"""Says how a source is read, for the commands and for planning: its shape, its columns' parts, and what is unused."""

import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tuneproof.data import shapes
from tuneproof.data.header import EMPTY, Header
from tuneproof.data.layout import ColumnLayout, Template
from tuneproof.data.rows.answers import references
from tuneproof.data.rows.cells import cell, named
from tuneproof.data.rows.choices import option_series
from tuneproof.data.rows.dialects import as_turns, is_python_turns
from tuneproof.data.rows.preferences import CHOSEN, REJECTED
from tuneproof.data.rows.turns import final_reply, tool_schemas

MOST_LISTED = 30
LIKELY_ANSWERS = ("ground_truth", "reference", "reference_answer", "reply", "assistant", "ideal", "gold", "completions")
SYSTEM_COLUMNS = ("system", *shapes.SYSTEM_PROMPTS)
IN_PROMPT = "To show it to the model, put it in a `template`."
UNNAMED = "It is read by itself only in a known shape, and without `prompt` or `template`."
REMEDIES = {
    **dict.fromkeys([*shapes.CONTEXTS, *shapes.PROMPTS, "contexts", "documents", "paragraph", "story"], IN_PROMPT),
    **dict.fromkeys(SYSTEM_COLUMNS, f"{UNNAMED} `system` sets one system message for all rows."),
    **dict.fromkeys(["history", "messages", *shapes.SHAREGPT], f"{UNNAMED} Put all turns in one column."),
    **dict.fromkeys(shapes.OPTIONS, "To list these options in the prompt, name the column as `choices`."),
    **dict.fromkeys(shapes.REASONING, 'To teach it, write a `target`, such as "<think>{COLUMN}</think>{ANSWER}".'),
    **dict.fromkeys(shapes.TOOLS, "Tools need function schemas, each with a `name` and `parameters`."),
    **dict.fromkeys(shapes.MEDIA["image"], "To show images to the model, set `images = true`."),
    **dict.fromkeys(["image_path", "image_file", "img"], 'To show images to the model, set `images = "COLUMN"`.'),
    **dict.fromkeys([*shapes.MEDIA["audio"], *shapes.MEDIA["video"]], "Models are given only text and images."),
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
    parts = {part: columns for part, columns in _parts(layout, header).items() if columns}
    used = {
        column if column in header.names else column.partition(".")[0] for part in parts.values() for column in part
    }
    unused = [name for name in header.names if name not in used]
    details = [f"{part}: {_listed(columns)}" for part, columns in parts.items()]
    if not layout.answer:
        ends_in_reply = layout.holds_both or (layout.prompt_holds_turns and _has_replies(layout, header))
        details.insert(1, f"answer: the last reply in {layout.prompt}" if ends_in_reply else "answer: none")
    elif structures := _structures(header, layout.answer):
        are_golds = layout.answer_lists_references and any(map(references, structures))
        details[list(parts).index("answer")] += ", any of whose texts is right" if are_golds else ", as JSON text"
    left_out = []
    for reason, count in Counter(layout.table.left_out.values()).items():
        first = next(place for place, its_reason in layout.table.left_out.items() if its_reason == reason)
        left_out.append(f"{first}{f' and {count - 1} more' if count > 1 else ''}, {reason}")
    shape = f"{layout.shape}, after `prepare`" if layout.table.is_prepared else layout.shape
    return Description(layout.source, shape, details, unused, left_out, list(_warnings(layout, header, unused)))


def cautions(layout: ColumnLayout) -> tuple[str, ...]:
    """Return what even someone who only runs a pipeline must be told of a source. All its rows have been read."""
    description = describe(layout, is_read=True)
    notes = [f"left out {rows}." for rows in description.left_out] + description.warnings
    if layout.answer and layout.answer_lists_references:
        answers = Header(layout.table, layout.source).values(layout.answer)
        if any(isinstance(answer, list) and len(references(answer) or ()) > 1 for answer in answers):
            notes.append(f"any one text of a list in {layout.answer!r} is right. For whole lists, grade with `json`.")
    return tuple(notes)


def _parts(layout: ColumnLayout, header: Header) -> dict[str, list[str]]:
    has_tools = layout.tools and any(map(tool_schemas, header.values(layout.tools)))
    rejected = header.first_of(REJECTED)
    chosen = header.first_of(CHOSEN) if rejected else None
    parts: dict[str, Sequence[str | None]] = {
        "prompt": [layout.context, *_columns(layout.prompt), layout.input],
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
    yield from (f"{place}: {doubt}" for doubt, place in layout.table.doubts.items())
    answer = layout.answer or "answer"
    for name, remedy in REMEDIES.items():
        for column in named([name], unused):
            # Beside a conversation, or in Alpaca's `text`, a second prompt is a copy.
            is_copy = remedy == IN_PROMPT and name in shapes.PROMPTS and layout.shape != shapes.NAMED.name
            is_replaced = layout.system is not None and name in SYSTEM_COLUMNS
            if not (is_copy or is_replaced) and header.values(column):
                yield f"the column {column!r} is not used. {remedy.replace('COLUMN', column).replace('ANSWER', answer)}"
    if not layout.choices and (series := option_series(unused)) and not _are_shown(layout, header, series):
        remedy = f"If they are options, set `choices = {json.dumps(series)}`."
        yield f"the columns {_listed(list(series))} are not used. {remedy}"
    if not layout.answer or named([shapes.LABEL, shapes.CATEGORY], [layout.answer]):
        for column in header.all_of(CHOSEN) if layout.answer else ():
            yield f'{layout.answer!r} is the answer. To grade by the chosen reply, set `answer = "{column}"`.'
        for column in named(LIKELY_ANSWERS, unused):
            yield f'the column {column!r} is not used. If it holds the answer, set `answer = "{column}"`.'
    if layout.answer and layout.prompt_holds_turns and not layout.target and _replaces_a_reply(layout, header):
        remedy = f'To teach the reply and grade by it, set `answer = "{layout.prompt}"`.'
        yield f"{layout.answer!r} takes the place of the last reply in {layout.prompt!r}. {remedy}"
    for column in filter(None, [layout.context, *_columns(layout.prompt), layout.input]):
        if structures := _structures(header, column):
            field = next(iter(structures[0])) if isinstance(structures[0], dict) else 0
            yield f"{column!r} holds lists or objects, which are read as JSON text. '{column}.{field}' names a part."
    is_text = isinstance(layout.prompt, str) and not layout.prompt_holds_turns
    for column in filter(None, [str(layout.prompt) if is_text else None, layout.answer]):
        texts = filter(is_python_turns, header.values(column))
        if any(column == layout.prompt or not as_turns(text) for text in texts):
            yield f"{column!r} is read as text, but looks like turns. If it is, save it as JSON Lines or Parquet."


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


def _replaces_a_reply(layout: ColumnLayout, header: Header) -> bool:
    for row in header.sample:
        reply, answer = final_reply(cell(row, str(layout.prompt))), cell(row, str(layout.answer))
        if reply and answer not in EMPTY and reply != (final_reply(answer) or str(answer).strip()):
            return True
    return False


def _has_replies(layout: ColumnLayout, header: Header) -> bool:
    return layout.prompt_holds_turns and any(map(final_reply, header.values(str(layout.prompt))))


def _columns(part: str | Template | None) -> list[str | None]:
    return list(part.columns.values()) if isinstance(part, Template) else [part]


def _listed(columns: list[str]) -> str:
    more = f" and {len(columns) - MOST_LISTED} more" if len(columns) > MOST_LISTED else ""
    return ", ".join(columns[:MOST_LISTED]) + more
