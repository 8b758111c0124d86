"""Makes an example of each row, once `Columns.layout` has decided which column holds what."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tuneproof.data.example import Example, Message, text_key
from tuneproof.data.formats.table import Row, Rows, Table
from tuneproof.data.rows.cells import BadRow, as_text, cell, fill, unpacked
from tuneproof.data.rows.choices import GoldForm, Options, options_of
from tuneproof.data.rows.filters import Condition
from tuneproof.data.rows.images import Images, RowImages, without_bytes
from tuneproof.data.rows.preferences import CHOSEN
from tuneproof.data.rows.turns import Opening, calls_as_text, last_reply, read_turns, split_prompt, tool_schemas
from tuneproof.data.splits import IndexEntry
from tuneproof.errors import InputError

CHOICES = "choices"


class Template(NamedTuple):
    text: str
    columns: dict[str, str]
    """This gives the column for each name that the template uses."""

    def texts(self, row: Row) -> dict[str, str]:
        return {field: as_text(cell(row, column)) for field, column in self.columns.items()}


@dataclass(frozen=True)
class ColumnLayout:
    """This is a table with its columns decided. `prompt`, `answer`, `tools` and `choices` hold columns' names."""

    table: Table
    source: str
    prompt: str | Template
    answer: str | None
    target: Template | None
    system: str | None
    system_column: str | None
    opening: Opening
    prompt_is_json: bool
    tools: str | None
    choices: str | tuple[str, ...] | None
    lists_choices: bool
    """The options are listed after the prompt, because no template places them."""
    gold_forms: tuple[GoldForm, ...]
    images: Images | None
    image_column: str | None
    conditions: list[tuple[str, Condition]]

    def rows(self) -> Rows:
        """Return the rows that pass the filter."""
        return self._filtered() if self.conditions else self.table.rows()

    def examples(self, wanted: Container[int] | None = None) -> Iterator[Example]:
        """Return all examples, or those at the `wanted` positions among the rows that pass the filter."""
        return (self.example(*item) for index, item in enumerate(self.rows()) if wanted is None or index in wanted)

    def example(self, place: str, row: Row) -> Example:
        if plain := self._plain(row):
            prompt, target = plain
            turns = (*self._system_turns, Message(role="user", content=prompt))
            return Example(messages=turns, answer=_gold(target), target=target, row=row, place=place)
        try:
            return self._example(row, place)
        except BadRow as error:
            raise error.located(self.source, place) from None

    def entries(self) -> Iterator[IndexEntry]:
        """Yield what splitting needs of each row. This checks the rows as `examples` does, and is faster."""
        for place, row in self.rows():
            if plain := self._plain(row):
                prompt, target = plain
                yield IndexEntry(text_key(prompt), _gold(target), place, row)
            else:
                example = self.example(place, row)
                yield IndexEntry(example.content_key, example.answer, place, row)

    def golds(self) -> Iterator[tuple[Options, str]]:
        """Yield each row's options and gold, from which `gold_forms` infers how the answers name their options."""
        for place, row in self.rows():
            try:
                yield options_of(row, self.choices or ()), _gold(self._answer(row, None)[0])
            except BadRow as error:
                raise error.located(self.source, place) from None

    def _filtered(self) -> Rows:
        is_any_kept = False
        for place, row in self.table.rows():
            try:
                is_kept = all(condition.holds(cell(row, column), column) for column, condition in self.conditions)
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
        extras = (self.target, self.tools, self.choices, self.images, self.prompt_is_json, self.table.may_hold_bytes)
        return isinstance(self.prompt, str) and not any(extras)

    def _plain(self, row: Row) -> tuple[str, str] | None:
        """Return the prompt and the answer, if the row is no more than these two texts, as in most large sources."""
        if self._may_be_plain:
            prompt = row.get(str(self.prompt))
            answer = cell(row, self.answer) if self.answer else ""
            if isinstance(prompt, str) and isinstance(answer, str | int | float):
                prompt = prompt.strip()
                return (prompt, as_text(answer)) if prompt else None
        return None

    def _example(self, row: Row, place: str) -> Example:
        row_images = self._row_images(row, self.images) if self.images else None
        options = options_of(row, self.choices) if self.choices else None
        turns, is_chat = self._turns(row, options, row_images)
        answer_text, answer_turns = self._answer(row, row_images)
        if is_chat or answer_turns:
            messages, rest = split_prompt(turns + answer_turns, self.opening, has_answer=bool(answer_text))
        else:
            messages, rest = turns, []
        if not messages or not (messages[-1].content or messages[-1].images or messages[-1].role == "tool"):
            column = f" in column {self.prompt!r}" if isinstance(self.prompt, str) else ""
            raise BadRow(f"the prompt{column} is empty. Fill it in or remove the row.")
        answer, target, demonstration = self._supervision(row, answer_text, rest, options)
        if options and self.lists_choices:
            last = max(index for index, turn in enumerate(messages) if turn.role == "user")
            listed = f"{messages[last].content}\n{options.listed()}".strip()
            messages[last] = messages[last].model_copy(update={"content": listed})
        row_system = row.get(self.system_column) if self.system_column and messages[0].role != "system" else None
        if self.system is not None:
            messages = [*self._system_turns, *(turn for turn in messages if turn.role != "system")]
        elif as_text(row_system):
            messages.insert(0, Message(role="system", content=as_text(row_system)))
        tools = tool_schemas(row.get(self.tools)) if self.tools else ()
        if tools is None and any(turn.tool_calls for turn in turns):
            raise BadRow("not a list of tool schemas. Give each a `name` and `parameters`.", self.tools)
        return Example(
            messages=tuple(messages),
            answer=answer,
            target=target,
            row=without_bytes(row) if self.table.may_hold_bytes or row_images else row,
            place=place,
            demonstration=tuple(demonstration),
            tools=tools or (),
            choices=options.texts if options else (),
            is_chat=is_chat,
        )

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
                texts[CHOICES] = options.listed()
            has_content = any(texts.values()) or (row_images and row_images.waiting) or (options and not texts)
            given: Any = fill(self.prompt.text, texts) if has_content else ""
        else:
            given = unpacked(cell(row, self.prompt)) if self.prompt_is_json else cell(row, self.prompt)
        is_chat = isinstance(given, list)
        try:
            turns = read_turns(given, row_images) if is_chat else [Message(role="user", content=as_text(given))]
            return row_images.place(turns) if row_images else turns, is_chat
        except BadRow as error:
            raise BadRow(str(error), self.prompt if isinstance(self.prompt, str) else None) from None

    def _answer(self, row: Row, row_images: RowImages | None) -> tuple[str, list[Message]]:
        """Return the answer column's text, or its turns instead if they call tools."""
        given = cell(row, self.answer) if self.answer else None
        try:
            if isinstance(given, list) and all(isinstance(turn, dict) and "role" in turn for turn in given):
                if any(turn.get("tool_calls") for turn in given):
                    return "", read_turns(given, row_images)
                if len(given) == 1:
                    return read_turns(given, row_images)[0].content.strip(), []
            reply = last_reply(given) if str(self.answer).strip().casefold() == CHOSEN else None
            return as_text(given) if reply is None else reply, []
        except BadRow as error:
            raise BadRow(str(error), self.answer) from None

    def _supervision(
        self, row: Row, answer_text: str, rest: list[Message], options: Options | None
    ) -> tuple[str, str, list[Message]]:
        """Return the answer, the target and the demonstration, given the `rest` of the turns after the prompt."""
        reply = ""
        demonstration = rest if len(rest) > 1 else []
        if rest and rest[-1].tool_calls:
            reply, demonstration = calls_as_text(rest[-1].tool_calls), rest
        elif rest:
            reply = rest[-1].content.strip()
        answer = _gold(answer_text or reply)
        target = reply if demonstration else answer_text or reply
        if options and answer:
            letter = options.letter(answer, self.gold_forms)
            if not demonstration:  # Working stays, and ends in the letter too.
                target = target.removesuffix(answer) + letter
            answer = letter
        if self.target:
            texts = self.target.texts(row)
            target = fill(self.target.text, texts)
            if not target or (texts and not any(texts.values())):
                raise BadRow("the `target` is empty. Fill it in or remove the row.")
            demonstration = [*rest[:-1], Message(role="assistant", content=target)] if len(rest) > 1 else []
        return answer, target, demonstration


def _gold(text: str) -> str:
    """Return the gold within an answer. In GSM8K, it follows the working, on a last line that starts with ####."""
    last_line = text.rpartition("\n")[2]
    return last_line.removeprefix("#### ").strip() if last_line.startswith("#### ") else text
