"""Decides which column of a source is the prompt, which the answer, and so on, for planning and the data stage."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tuneproof.data.cells import CHOICES, BadRow, as_text, cell, named, template_fields
from tuneproof.data.columns import Columns
from tuneproof.data.formats.table import Match, Table
from tuneproof.data.shapes import known
from tuneproof.data.shapes.doubts import refuse_doubts
from tuneproof.data.shapes.header import Header
from tuneproof.data.shapes.known import CATEGORY, LABEL, MEDIA, PROMPTS, REPLIES, Shape
from tuneproof.data.shapes.layout import ColumnLayout, Template
from tuneproof.data.shapes.rows.answers import reply_text
from tuneproof.data.shapes.rows.choices import LETTER, gold_forms, option_series, options_of
from tuneproof.data.shapes.rows.dialects import as_turns, earlier_turns, is_python_turns, opening_question
from tuneproof.data.shapes.rows.filters import truth
from tuneproof.data.shapes.rows.images import Images
from tuneproof.data.shapes.rows.packed import unpacked
from tuneproof.data.shapes.rows.preferences import CHOSEN, REJECTED
from tuneproof.data.shapes.rows.turns import differs_from_the_reply, final_reply, tool_schemas
from tuneproof.data.shapes.squad import one_row_a_question
from tuneproof.data.sketches import ANY_SHAPE
from tuneproof.errors import InputError

TEXT_GRADERS = ("exact", "f1", "rouge_l", "chrf", "judge")
"""For these graders, an answer that is a list of texts means any of them."""


class ColumnFinder(NamedTuple):
    """Finds the columns that a task names, and detects those that it leaves open."""

    given: Columns

    def is_header(self, cells: list[str]) -> Match:
        """Tell whether these cells name a column of the prompt, which sets a header apart from a title above it."""
        if self.given.template is not None:
            wanted = template_fields(self.given.template)
            if self.given.images is not False:
                wanted += MEDIA["image"] if self.given.images is True else [self.given.images]
            return Match.NAMED if named(wanted, cells) else Match.NONE
        if self.given.prompt is not None:
            return Match.NAMED if named([self.given.prompt], cells) else Match.NONE
        names = [*cells, self.given.answer or ""] if self.given.is_unlabelled else cells
        if not (named(PROMPTS, cells) or any(shape.is_named_by(names) for shape in known.SHAPES)):
            return Match.NONE
        is_known = all(named([*known.KNOWN_NAMES, self.given.answer or ""], [cell]) for cell in cells if cell.strip())
        return Match.KNOWN if is_known else Match.LIKELY

    def layout(self, table: Table, source: str, images: Images) -> ColumnLayout:
        """Match the settings, and then the table of shapes, to the columns. Errors call the table `source`."""
        header = Header(table, source)
        _refuse_a_table_in_one_row(header)
        is_named = [
            name for name in (self.given.prompt, *template_fields(self.given.template or "")) if name in header.names
        ]
        if not is_named and (questions := one_row_a_question(header)):
            header = Header(questions, source)
        shape, prompt = self._prompt(header)
        is_detected = shape is not known.NAMED
        holds_turns = isinstance(prompt, str) and self._holds_turns(header, shape, prompt)
        is_text = is_detected and not holds_turns
        following = header.first_of(shape.input)
        target = self._target(header)
        options = self._choices(header) or (_option_columns(header) if is_detected else ())
        taken = list(prompt.columns.values()) if isinstance(prompt, Template) else [prompt]
        replies = _replies_in(header, prompt) if isinstance(prompt, str) and holds_turns else []
        rating = self._rating(header, taken, has_replies=any(replies))
        answer = self._answer(header, shape, [*taken, rating], target, replies, has_options=bool(options))
        taught = [answer or "", *(target.columns.values() if target else ())]
        if (
            not self.given.choices
            and options
            and (options in taught or not _are_options(header, options, str(prompt), answer))
        ):
            options = ()
        image_column = self._image_column(header)
        layout = ColumnLayout(
            table=header.table,
            source=source,
            shape=shape.name,
            prompt=prompt,
            prompt_holds_turns=holds_turns,
            holds_both=is_text and self.given.answer is None and bool(named(CHOSEN, [str(prompt)])),
            context=header.first_of(name for name in shape.context if name != answer) if is_text else None,
            input=following,
            history=_history(header) if is_detected and not named(["history"], taught) else None,
            answer=None if holds_turns and answer == prompt else answer,
            answer_lists_references=not options  # A list of options means them all.
            and (
                self.given.lists_are_references or (not self.given.answer and bool(named(["answers"], [str(answer)])))
            ),
            target=target,
            system=self.given.system,
            system_column=self._system_column(header, shape, answer),
            opening=self.given.opening,
            tools=_tools(header),
            choices=options,
            needs_choices=bool(self.given.choices),
            lists_choices=not (self.given.choices and CHOICES in template_fields(self.given.template or "")),
            gold_forms=(self.given.answer_is,) if self.given.answer_is else ("letter", "text"),
            images=images if self.given.images else None,
            image_column=image_column,
            unread_media={
                medium: column
                for medium, names in MEDIA.items()
                if (column := header.first_of(names)) and not (medium == "image" and self.given.images)
            },
            rating=rating,
            conditions=[(header.find("filter", name), condition) for name, condition in self.given.filter.items()],
            is_unlabelled=self.given.is_unlabelled,
        )
        refuse_doubts(layout, header, is_answer_named=self.given.answer is not None)
        if options and layout.answer and not self.given.answer_is:
            return replace(layout, gold_forms=gold_forms(layout.golds()))
        return layout

    def _prompt(self, header: Header) -> tuple[Shape, str | Template]:
        """Return the source's shape, and the prompt's column or template."""
        if self.given.template is not None:
            return known.NAMED, _template(
                header, "template", self.given.template, but=CHOICES if self.given.choices else None
            )
        if self.given.prompt is not None:
            return known.NAMED, header.find("prompt", self.given.prompt, but=self.given.answer)
        # The answer's column is no candidate, unless it is a conversation that ends in the answer.
        is_reply = self.given.answer in header.names and any(_replies_in(header, str(self.given.answer)))
        unfit = [] if is_reply else [self.given.answer]
        unfit += _copies_of_a_conversation(header)
        rivals = [name for name in named(PROMPTS, header.names) if name not in unfit]
        if is_reply and (others := [name for name in rivals if name != self.given.answer]):
            rivals, unfit = others, [*unfit, self.given.answer]
        for shape in known.SHAPES:
            prompt = next((name for name in header.all_of(shape.prompt) if name not in unfit), None)
            lacks_only_its_answer = self.given.is_unlabelled and named([self.given.answer or ""], shape.answer)
            answer = () if lacks_only_its_answer else shape.answer
            parts = [names for names in (shape.input, shape.context, answer, shape.beside) if names]
            if not prompt or not all(set(header.all_of(names)) - {prompt} for names in parts):
                continue
            if self.given.answer in header.all_of([*shape.input, *shape.context]):
                continue
            if set(rivals) <= {prompt.partition(".")[0], *header.all_of([*shape.input, *shape.copies])}:
                if shape.refusal:
                    raise InputError(f"{header.source}: {shape.name} are not read, because {shape.refusal}")
                return shape, prompt
        header.only("prompt", rivals)
        remedy = f"Name its column with `prompt = ...`, or write a `template`. {ANY_SHAPE}"
        raise InputError(f"{header.source}: cannot tell the prompt among {header.names[:50]}. {remedy}")

    def _holds_turns(self, header: Header, shape: Shape, column: str) -> bool:
        if named(["messages", *known.SHAREGPT], [column]):
            return True
        values = header.values(column)
        if named(["prompt", "contents", *CHOSEN], [column]) or not all(isinstance(value, str) for value in values):
            return any(as_turns(value) or is_python_turns(value) for value in values)
        if shape.input or not any(as_turns(value) or is_python_turns(value) for value in values):
            return False
        # As text, a finished dialogue with an answer of its own is something to classify or to summarise.
        answer = header.first_of(
            [self.given.answer] if self.given.answer else [*REPLIES, LABEL, CATEGORY, *shape.answer]
        )
        return not (answer and answer != column and differs_from_the_reply(header.sample, column, answer))

    def _target(self, header: Header) -> Template | None:
        if self.given.target is None:
            return None
        return _template(
            header, "target", self.given.target if "{" in self.given.target else f"{{{self.given.target}}}"
        )

    def _rating(self, header: Header, taken: list[str], has_replies: bool) -> str | None:
        """Return the column that says whether each reply is a good one, as data for KTO has it."""
        has_completion = bool(set(header.all_of(["completion"])) - set(taken))
        for column in header.all_of(["kto_tag", LABEL] if has_replies or has_completion else ["kto_tag"]):
            is_spoken_for = named([column], [self.given.answer or "", *self.given.filter, *taken])
            values = header.values(column)
            if not is_spoken_for and values and all(truth(value) is not None for value in values):
                return column
        return None

    def _answer(
        self,
        header: Header,
        shape: Shape,
        taken: list[str | None],
        target: Template | None,
        replies: list[str | None],
        has_options: bool,
    ) -> str | None:
        """Return the answer's column. `replies` are those in which some of the prompt's conversations end."""
        if self.given.is_unlabelled:
            return None
        if self.given.answer is not None:
            return header.find("answer", self.given.answer, but=self.given.prompt)

        def free(names: known.Names) -> list[str]:
            return [name for name in header.all_of(names) if name not in taken]

        # Beside a filter on it, a label that rates replies is no answer either.
        labels = [name for name in free((LABEL,)) if not (named([name], self.given.filter) and any(replies))]
        matches = [*free(REPLIES), *labels]
        if matches and named(["text"], [str(taken[0])]):  # A text may as well be one to classify.
            matches += free((CATEGORY,))
        if target and named(["answer"], target.columns.values()):
            matches = named(["answer"], header.names)
        elif target and matches:
            matches = [name for name in matches if name not in target.columns.values()] or free((CATEGORY,)) or matches
        rarer = free((*shape.answer, *known.RARER_ANSWERS, *(known.OPTION_ANSWERS if has_options else ())))
        if not matches and free(CHOSEN):
            matches = [name for name in free((CATEGORY,)) if _is_mentioned(header, name, [taken[0], *free(CHOSEN)])]
        if not matches:
            return next(iter(rarer or ([] if any(replies) else free((CATEGORY,)))), None)
        if matches == labels and free(CHOSEN) and free(REJECTED):
            matches += free(CHOSEN)
        elif matches == labels and any(replies):
            given = [as_text(cell(row, labels[0])) for row in header.rows_with(str(taken[0]))]
            if any(reply and label not in ("", reply) for reply, label in zip(replies, given, strict=True)):
                raise InputError(
                    f"{header.source}: either {labels[0]!r} or the last reply in {taken[0]!r} could be the answer. "
                    f'Choose with `answer = "{labels[0]}"` or `answer = "{taken[0]}"`. If the label rates the '
                    "reply, keep the good ones with `filter`."
                )
        answer = header.only("answer", sorted(matches, key=header.names.index))
        outputs = header.values(str(answer)) if self.given.lists_are_references and shape.input else []
        if outputs and all(isinstance(output, list) and len(output) == 2 for output in outputs):
            raise InputError(
                f"{header.source}: the two texts in {answer!r} could both be right, or be a chosen and a rejected "
                f'reply, as LLaMA-Factory once had them. Choose with `answer = "{answer}"` or `answer = "{answer}.0"`.'
            )
        return answer

    def _system_column(self, header: Header, shape: Shape, answer: str | None) -> str | None:
        if shape is known.NAMED:
            return None
        columns = header.all_of([*(["system"] if shape.has_system else []), *known.SYSTEM_PROMPTS])
        return next((column for column in columns if column != answer), None)

    def _choices(self, header: Header) -> str | tuple[str, ...]:
        if isinstance(self.given.choices, str):
            return header.find("choices", self.given.choices)
        return tuple(header.find("choices", name) for name in self.given.choices or ())

    def _image_column(self, header: Header) -> str | None:
        if isinstance(self.given.images, str):
            return header.find("images", self.given.images)
        return header.only("images", named(MEDIA["image"], header.names)) if self.given.images else None


def _refuse_a_table_in_one_row(header: Header) -> None:
    """Refuse the JSON objects in which pandas saves a whole table by its columns or by its index."""
    if not (header.table.is_ragged and header.names and len(header.sample) == 1):
        return
    values = list(header.sample[0].values())
    if all(isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values):
        is_table = any(all(map(str.isdecimal, keys)) for keys in (header.names, values[0]))
    elif all(isinstance(value, list) and 1 < len(value) == len(values[0]) for value in values):
        kinds = {type(value[0]) for value in values}
        is_table = str in kinds and dict not in kinds  # One example may list turns or token ids.
    else:
        is_table = False
    if is_table or set(header.names) - {"index"} == {"columns", "data"}:
        raise InputError(
            f"{header.source}: its one object holds a whole table, and not one example. "
            'Save an object for each row, as pandas does with `to_json(orient="records")`.'
        )


def _template(header: Header, key: str, text: str, but: str | None = None) -> Template:
    return Template(text, {field: header.find(key, field) for field in template_fields(text) if field != but})


def _replies_in(header: Header, column: str) -> list[str | None]:
    """Return the reply that ends each sampled conversation, or None for one that ends otherwise."""
    return [final_reply(value) for value in header.values(column)]


def _copies_of_a_conversation(header: Header) -> list[str]:
    """Return the columns that repeat a conversation's question, as UltraChat's `prompt` and a rendered `text` do."""
    column = header.first_of(["messages", *known.SHAREGPT])
    if not column or not (others := [name for name in named(PROMPTS, header.names) if name != column]):
        return []
    if named(known.SHAREGPT, [column]) and header.all_of([*REPLIES, LABEL]):
        return []  # That is the answer to the other column's prompt.
    rows = header.rows_with(column)
    questions = [opening_question(cell(row, column)) for row in rows]

    def is_copy(name: str) -> bool:
        pairs = zip(questions, rows, strict=True)
        return sum(bool(question) and question in str(row.get(name)) for question, row in pairs) > len(rows) / 2

    return list(filter(is_copy, others))


def _is_mentioned(header: Header, column: str, texts: list[str | None]) -> bool:
    """Tell whether most rows' texts have the column's value among their words, as they have a gold, but no metadata."""
    rows = header.rows_with(column)
    patterns = [rf"\b{re.escape(str(row[column]))}\b" for row in rows]
    mentions = (
        re.search(word, " ".join(str(row.get(name or "")) for name in texts))
        for word, row in zip(patterns, rows, strict=True)
    )
    return sum(map(bool, mentions)) > len(rows) / 2


def _history(header: Header) -> str | None:
    """Return the column `history` if it holds earlier turns, and not, say, a patient's history."""
    column = header.first_of(["history"])
    return column if column and any(earlier_turns(value) is not None for value in header.values(column)) else None


def _tools(header: Header) -> str | None:
    """Return the column with function schemas, else `tools`, which must hold them in any row that calls a tool."""
    columns = header.all_of(known.TOOLS)
    with_schemas = (column for column in columns if any(map(tool_schemas, header.values(column))))
    return next(with_schemas, "tools" if "tools" in columns else None)


def _option_columns(header: Header) -> str | tuple[str, ...]:
    """Return the column that may list options, or a series of columns such as A, B, C or option_1, option_2."""
    for column in header.all_of(known.OPTIONS):
        if any(isinstance(unpacked(value), list | dict) for value in header.values(column)):
            return column
    return option_series(header.names)


def _are_options(header: Header, columns: str | tuple[str, ...], prompt: str, answer: str | None) -> bool:
    """Tell whether most rows have options there that their answer names, and that their prompt does not show yet."""
    rows = header.rows_with(columns if isinstance(columns, str) else columns[0])
    is_lettered = not isinstance(columns, str) and len(columns[0].strip()) == 1
    fitting = shown = 0
    for row in rows:
        with suppress(BadRow):
            options, gold = options_of(row, columns), reply_text(cell(row, answer)) if answer else ""
            # Columns called just `a` and `b` may as well be the terms of a sum, or a pair to compare.
            needs_letter = is_lettered and (len(columns) == 2 or not any(map(str.isalpha, "".join(options.texts))))
            is_named = options.readings(gold) and (LETTER.fullmatch(gold) or not needs_letter)
            is_plain_list = isinstance(columns, str) and not any(text.startswith("{") for text in options.texts)
            fitting += bool(is_named if gold else is_plain_list)
            texts = options.lettered or options.texts
            shown += all(text in str(cell(row, prompt)) or text in as_text(cell(row, prompt)) for text in texts)
    return fitting > len(rows) / 2 and shown < fitting
