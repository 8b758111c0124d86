"""Makes an example of each row, once `ColumnFinder` has decided which column holds what."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tuneproof.data.cells import CHOICES, BadRow, as_text, cell, fill, listing, named
from tuneproof.data.columns import Condition, GoldForm, Opening
from tuneproof.data.example import Example, Message
from tuneproof.data.formats.table import Row, Rows, Table
from tuneproof.data.shapes.header import EMPTY
from tuneproof.data.shapes.rows.answers import gold_in, references, reply_text
from tuneproof.data.shapes.rows.choices import Options, options_of
from tuneproof.data.shapes.rows.dialects import (
    START_OF_TURNS,
    as_turns,
    earlier_turns,
    is_python_turns,
    may_be_turns,
    opening_question,
    role_of,
    transcript_turns,
)
from tuneproof.data.shapes.rows.filters import holds, truth
from tuneproof.data.shapes.rows.images import Images, RowImages, without_bytes
from tuneproof.data.shapes.rows.packed import unpacked, unpacked_python
from tuneproof.data.shapes.rows.preferences import CHOSEN, shared_start
from tuneproof.data.shapes.rows.turns import calls_as_text, read_turns, split_prompt, system_text, tool_schemas
from tuneproof.data.shapes.totals import without_total
from tuneproof.errors import InputError

UNREADABLE_TURNS = (
    "its turns are cut off, or are text that cannot be read. Mend the cell, or save the data as JSON Lines or Parquet."
)


class Template(NamedTuple):
    text: str
    columns: dict[str, str]
    """The column for each name that the template uses."""

    def texts(self, row: Row) -> dict[str, str]:
        return {name: as_text(cell(row, column)) for name, column in self.columns.items()}


@dataclass(frozen=True)
class ColumnLayout:
    """A table with its columns decided. Most fields hold the name of the column that plays that part."""

    table: Table
    source: str
    shape: str
    prompt: str | Template
    prompt_holds_turns: bool
    holds_both: bool
    """The prompt's column holds a chosen text, which starts with the prompt and goes on with the answer."""
    context: str | None
    input: str | None
    history: str | None
    answer: str | None
    answer_lists_references: bool
    target: Template | None
    system: str | None
    """The task's own system message, and no column."""
    system_column: str | None
    opening: Opening
    tools: str | None
    choices: str | tuple[str, ...]
    needs_choices: bool
    """The task names the options, so a row without any is an error."""
    lists_choices: bool
    """The options are listed after the prompt, because no template places them."""
    gold_forms: tuple[GoldForm, ...]
    images: Images | None
    image_column: str | None
    unread_media: dict[str, str]
    """The column of each medium that the model is not shown. A prompt with a place for one is refused."""
    rating: str | None
    """The column that says whether the row's reply is a good one."""
    conditions: list[tuple[str, Condition]]
    is_unlabelled: bool

    @property
    def may_leave_out(self) -> bool:
        return self.table.is_spreadsheet or self.table.is_prepared or bool(self.rating)

    def rows(self) -> Rows:
        """Return the rows that are examples and pass the filter."""
        rows = without_total(self.table)
        rows = self._well_rated(rows, self.rating) if self.rating else rows
        return self._filtered(rows) if self.conditions else rows

    def examples(self, wanted: Container[int] | None = None) -> Iterator[Example]:
        """Return all examples, or those at the `wanted` positions among the rows that pass the filter."""
        return (self.example(*item) for index, item in enumerate(self.rows()) if wanted is None or index in wanted)

    def example(self, place: str, row: Row) -> Example:
        if plain := self._plain(row):
            prompt, target = plain
            turns = (*self._system_turns, Message(role="user", content=prompt))
            return Example(messages=turns, answer=gold_in(target), target=target, row=row, place=place)
        try:
            example = self._example(row, place)
        except BadRow as error:
            raise error.located(self.source, place) from None
        return example.without_gold() if self.is_unlabelled else example  # A conversation may end in a reply.

    def lists_references(self, row: Row) -> bool:
        """Tell whether the row's answer is read as a list of golds."""
        if not (self.answer and self.answer_lists_references):
            return False
        return references(cell(row, self.answer)) is not None

    def golds(self) -> Iterator[tuple[Options, str]]:
        """Yield each row's options and gold, from which `gold_forms` infers how the answers name their options."""
        for place, row in self.rows():
            try:
                if options := self._options(row):
                    yield options, gold_in(self._answer(row, None, "")[0])
            except BadRow as error:
                raise error.located(self.source, place) from None

    def _well_rated(self, rows: Rows, rating: str) -> Rows:
        is_any_kept = False
        for place, row in rows:
            if (is_good := truth(row.get(rating))) is None:
                raise BadRow("the rating is neither true nor false. Correct it.", rating).located(self.source, place)
            if is_good:
                is_any_kept = True
                yield place, row
            else:
                self.table.left_out[place] = f"because {rating!r} is false"
        if not is_any_kept:
            remedy = f'Add good replies, or set `answer = "{rating}"` if that is what the model is to tell.'
            raise InputError(f"{self.source}: {rating!r} is false in every row, so no reply is to be learnt. {remedy}")

    def _filtered(self, rows: Rows) -> Rows:
        is_any_kept = False
        for place, row in rows:
            try:
                is_kept = all(holds(condition, cell(row, column), column) for column, condition in self.conditions)
            except BadRow as error:
                raise error.located(self.source, place) from None
            if is_kept:
                is_any_kept = True
                yield place, row
        if not is_any_kept:
            raise InputError(f"{self.source}: no row passes `filter`. Loosen it; values are compared as text.")

    @cached_property
    def _system_turns(self) -> tuple[Message, ...]:
        return () if self.system is None else (Message(role="system", content=self.system),)

    @cached_property
    def _may_be_plain(self) -> bool:
        of_the_prompt = (self.context, self.input, self.history, self.system_column, self.tools, self.choices)
        of_the_cells = (self.images, self.unread_media, self.prompt_holds_turns, self.table.may_hold_bytes)
        return isinstance(self.prompt, str) and not any((self.target, self._is_pair, *of_the_prompt, *of_the_cells))

    @cached_property
    def _is_pair(self) -> bool:
        return self.holds_both or bool(named(CHOSEN, [self.answer or ""]))

    def _plain(self, row: Row) -> tuple[str, str] | None:
        """Return the prompt and the answer, if the row is no more than these two texts, as in most large sources."""
        if self._may_be_plain:
            prompt = row.get(str(self.prompt))
            answer = cell(row, self.answer) if self.answer else ""
            is_text = isinstance(answer, str) and not (self.answer_lists_references and answer.startswith(("[", "{")))
            if isinstance(prompt, str) and (is_text or isinstance(answer, int | float)) and not may_be_turns(answer):
                prompt = prompt.strip()
                return (prompt, reply_text(answer, prompt)) if prompt else None
        return None

    def _example(self, row: Row, place: str) -> Example:
        row_images = self._row_images(row, self.images) if self.images else None
        options = self._options(row)
        turns, is_chat = self._turns(row, options, row_images)
        self._refuse_unread_media(row, turns)
        answer_text, answer_turns, alternatives = self._answer(row, row_images, turns[-1].content if turns else "")
        if is_chat or answer_turns:
            messages, rest = split_prompt(turns + answer_turns, self.opening, has_answer=bool(answer_text))
        else:
            messages, rest = turns, []
        if not messages or not (messages[-1].content or messages[-1].images or messages[-1].role == "tool"):
            column = f" in column {self.prompt!r}" if isinstance(self.prompt, str) else ""
            raise BadRow(f"the prompt{column} is empty. Fill it in or remove the row.")
        answer, target, demonstration = self._supervision(row, answer_text, rest, options, messages[-1].content)
        if options and self.lists_choices:
            last = max(index for index, turn in enumerate(messages) if turn.role == "user")
            listed = f"{messages[last].content}\n{listing(options.texts)}".strip()
            messages[last] = messages[last].replace(content=listed)
        tools = tool_schemas(cell(row, self.tools)) if self.tools else ()
        if tools is None and any(turn.tool_calls for turn in turns):
            raise BadRow("not a list of tool schemas. Give each a `name` and `parameters`.", self.tools)
        return Example(
            messages=tuple(self._with_earlier_turns(row, messages)),
            answer=answer,
            target=target,
            row=without_bytes(row) if self.table.may_hold_bytes or row_images else row,
            place=place,
            demonstration=tuple(demonstration),
            tools=tools or (),
            choices=options.texts if options else (),
            is_chat=is_chat,
            alternatives=alternatives,
        )

    def _options(self, row: Row) -> Options | None:
        columns = [self.choices] if isinstance(self.choices, str) else self.choices
        has_options = self.needs_choices or any(cell(row, column) not in EMPTY for column in columns)
        return options_of(row, self.choices) if has_options else None

    def _refuse_unread_media(self, row: Row, turns: list[Message]) -> None:
        for medium, column in self.unread_media.items():
            if row.get(column) not in EMPTY and any(f"<{medium}>" in turn.content for turn in turns):
                is_image = medium == "image"
                remedy = "Set `images = true`." if is_image else "Only text and images are read. Remove the row."
                raise BadRow(
                    f"the prompt has a place for it, <{medium}>, but the model would not get it. {remedy}", column
                )

    def _with_earlier_turns(self, row: Row, messages: list[Message]) -> list[Message]:
        """Return the prompt after its system message and its history."""
        if self.history and row.get(self.history) not in EMPTY:
            if (earlier := earlier_turns(row[self.history])) is None:
                raise BadRow('not a list of earlier turns. Write them as [["question", "reply"]].', self.history)
            start = 1 if messages[0].role == "system" else 0
            messages = [*messages[:start], *read_turns(earlier, None), *messages[start:]]
        if self.system is not None:
            return [*self._system_turns, *(turn for turn in messages if turn.role != "system")]
        if self.system_column and messages[0].role != "system" and (text := system_text(row.get(self.system_column))):
            return [Message(role="system", content=text), *messages]
        return messages

    def _row_images(self, row: Row, images: Images) -> RowImages:
        given = unpacked(cell(row, self.image_column)) if self.image_column else None
        values = given if isinstance(given, list) else [given]
        try:
            return RowImages(images, waiting=[images.name(value) for value in values if value])
        except BadRow as error:
            raise BadRow(str(error), self.image_column) from None

    def _turns(self, row: Row, options: Options | None, row_images: RowImages | None) -> tuple[list[Message], bool]:
        """Return the turns that the prompt's column or template gives, and whether the source has them as turns."""
        if isinstance(self.prompt, Template):
            texts = self.prompt.texts(row)
            if options and not self.lists_choices:
                texts[CHOICES] = listing(options.texts)
            has_content = any(texts.values()) or (row_images and row_images.waiting) or (options and not texts)
            given: Any = fill(self.prompt.text, texts) if has_content else ""
        else:
            given = self._prompt_cell(row, self.prompt)
        is_chat = isinstance(given, list)
        try:
            turns = read_turns(given, row_images) if is_chat else [Message(role="user", content=as_text(given))]
            return row_images.place(turns) if row_images else turns, is_chat
        except BadRow as error:
            raise BadRow(str(error), self.prompt if isinstance(self.prompt, str) else None) from None

    def _prompt_cell(self, row: Row, column: str) -> Any:
        """Return the prompt's turns as the source has them, or its text with the context and the input."""
        given = cell(row, column)
        if self.prompt_holds_turns:
            given = as_turns(given) or unpacked(given)
            if isinstance(given, str) and START_OF_TURNS.match(given):
                raise BadRow(UNREADABLE_TURNS, column)
        if isinstance(given, list) and not self.input:
            return given
        if self.holds_both:
            return transcript_turns(given) or shared_start(row, column)[0]
        if len(whole := self._answer_turns(row)) > 2 and role_of(whole[0]) != "assistant":
            # The prompt's column has only one of this conversation's turns.
            questions = [index for index, turn in enumerate(whole) if role_of(turn) == "user"]
            return whole[: max(questions, default=-1) + 1]
        if self._is_pair and (transcript := transcript_turns(given)):
            return [turn for turn in transcript if turn["content"]]
        text = "\n\n".join(filter(None, [as_text(given), as_text(row.get(self.input)) if self.input else ""]))
        context = as_text(row.get(self.context)) if self.context else ""
        return f"{context}\n\n{text}" if text and context not in text else text

    def _answer_turns(self, row: Row) -> list[Any]:
        given = cell(row, self.answer) if self.answer else None
        if self._is_pair:
            return as_turns(given) or transcript_turns(given) or []
        turns = as_turns(given)
        if not turns and is_python_turns(given) and isinstance(unpacked_python(given), str):
            raise BadRow(UNREADABLE_TURNS, self.answer)
        if not turns or self.prompt_holds_turns:
            return turns or []
        # Otherwise the task may be to write a dialogue as JSON.
        is_reply = role_of(turns[0]) == "assistant" or (len(turns) == 1 and isinstance(given, list))
        repeats_the_prompt = opening_question(turns) == as_text(row.get(str(self.prompt)))
        return turns if is_reply or repeats_the_prompt else []

    def _answer(
        self, row: Row, row_images: RowImages | None, prompt: str
    ) -> tuple[str, list[Message], tuple[str, ...]]:
        """Return the answer column's text, or its turns if they are more than a text, and any further golds."""
        if self.holds_both and not transcript_turns(cell(row, str(self.prompt))):
            return shared_start(row, str(self.prompt))[1], [], ()
        given = cell(row, self.answer) if self.answer else None
        try:
            if turns := self._answer_turns(row):
                if len(turns) > 1 and role_of(turns[0]) != "assistant":  # They repeat the prompt.
                    questions = [index for index, turn in enumerate(turns) if role_of(turn) == "user"]
                    turns = turns[max(questions, default=-1) + 1 :]
                replies = read_turns(turns, row_images)
                if not replies or (self._is_pair and replies[-1].role != "assistant"):
                    raise BadRow("its turns do not end in a reply of text. Add one, or remove the row.")
                is_text = len(replies) == 1 and not replies[0].tool_calls
                return (reply_text(replies[0].content, prompt), [], ()) if is_text else ("", replies, ())
            if self.answer_lists_references and (texts := references(given)) is not None:
                return next(iter(texts), ""), [], tuple(map(gold_in, texts[1:]))
            return reply_text(given, prompt), [], ()
        except BadRow as error:
            raise BadRow(str(error), self.answer) from None

    def _supervision(
        self, row: Row, answer_text: str, rest: list[Message], options: Options | None, prompt: str
    ) -> tuple[str, str, list[Message]]:
        """Return the answer, the target and the demonstration, given the `rest` of the turns after the prompt."""
        reply = ""
        demonstration = rest if len(rest) > 1 else []
        if rest and rest[-1].tool_calls:
            reply, demonstration = calls_as_text(rest[-1].tool_calls), rest
        elif rest:
            reply = reply_text(rest[-1].content, prompt)
        answer = gold_in(answer_text or reply)
        target = reply if demonstration else answer_text or reply
        if options and answer:
            letter = options.letter(answer, self.gold_forms)
            if not demonstration:  # Working stays, and ends in the letter too.
                target = target.removesuffix(answer) + letter
            answer = letter
        if self.target:
            texts = self.target.texts(row)
            target = fill(self.target.text, texts)
            if len(texts) == 1 and target in texts.values():  # It is one column, whose code keeps its indentation.
                target = reply_text(cell(row, *self.target.columns.values()), prompt)
            if not target or (texts and not any(texts.values())):
                raise BadRow("the `target` is empty. Fill it in or remove the row.")
            demonstration = [*rest[:-1], Message(role="assistant", content=target)] if len(rest) > 1 else []
        return answer, target, demonstration
