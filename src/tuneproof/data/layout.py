"""Makes an example of a row, once it is known which column holds what."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tuneproof.data.example import Example, Message, text_key
from tuneproof.data.formats.table import Row, Rows, Table
from tuneproof.data.rows.cells import BadRow, as_text, cell, fill, unpacked
from tuneproof.data.rows.choices import GoldForm, Options, options_of
from tuneproof.data.rows.filters import Condition
from tuneproof.data.rows.images import Images, without_bytes
from tuneproof.data.rows.preferences import CHOSEN
from tuneproof.data.rows.turns import (
    Opening,
    RowImages,
    calls_as_text,
    last_reply,
    part,
    read_turns,
    tool_schemas,
    with_pictures,
)
from tuneproof.data.splits import IndexEntry
from tuneproof.errors import InputError

CHOICES = "choices"


class Template(NamedTuple):
    text: str
    columns: dict[str, str]
    """By the name that the template uses."""

    def texts(self, row: Row) -> dict[str, str]:
        return {field: as_text(cell(row, column)) for field, column in self.columns.items()}


@dataclass(frozen=True)
class ColumnLayout:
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
    """After the prompt, because no template places them."""
    gold_forms: tuple[GoldForm, ...]
    images: Images | None
    image_column: str | None
    conditions: list[tuple[str, Condition]]

    def rows(self) -> Rows:
        """Those that pass the filter."""
        return self._filtered() if self.conditions else self.table.rows()

    def examples(self, wanted: Container[int] | None = None) -> Iterator[Example]:
        """`wanted` counts the rows that pass the filter."""
        return (self.example(*item) for index, item in enumerate(self.rows()) if wanted is None or index in wanted)

    def example(self, place: str, row: Row) -> Example:
        if plain := self._plain(row):
            prompt, target = plain
            turns = (*self._system_turns, Message(role="user", content=prompt))
            return Example(messages=turns, answer=_gold(target), target=target, row=row, place=place)
        try:
            return self._example(row, place)
        except BadRow as error:
            raise InputError(error.at(self.source, place)) from None

    def entries(self) -> Iterator[IndexEntry]:
        """Checks each row as `examples` does, and is faster."""
        for place, row in self.rows():
            if plain := self._plain(row):
                yield IndexEntry(text_key(plain[0]), _gold(plain[1]), place, row)
            else:
                example = self.example(place, row)
                yield IndexEntry(example.content_key, example.answer, place, row)

    def golds(self) -> Iterator[tuple[Options, str]]:
        for place, row in self.rows() if self.answer and self.choices else ():
            try:
                yield options_of(row, self.choices or ()), _gold(self._answer(row, None)[0])
            except BadRow as error:
                raise InputError(error.at(self.source, place)) from None

    def _filtered(self) -> Rows:
        is_any_kept = False
        for place, row in self.table.rows():
            try:
                is_kept = all(condition.holds(cell(row, column), column) for column, condition in self.conditions)
            except BadRow as error:
                raise InputError(error.at(self.source, place)) from None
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
        more = (self.target, self.tools, self.choices, self.images, self.prompt_is_json, self.table.may_hold_bytes)
        return isinstance(self.prompt, str) and not any(more)

    def _plain(self, row: Row) -> tuple[str, str] | None:
        """The prompt and the answer, if the row is no more than these two texts. Most large sources are such."""
        if self._may_be_plain:
            prompt, answer = row.get(str(self.prompt)), cell(row, self.answer) if self.answer else ""
            if isinstance(prompt, str) and isinstance(answer, str | int | float) and (prompt := prompt.strip()):
                return prompt, as_text(answer)
        return None

    def _example(self, row: Row, place: str) -> Example:
        pictures = self._pictures(row, self.images) if self.images else None
        options = options_of(row, self.choices) if self.choices else None
        turns, is_chat = self._turns(row, options, pictures)
        given, more = self._answer(row, pictures)
        messages, rest = part(turns + more, self.opening, bool(given)) if is_chat or more else (turns, [])
        if not messages or not (messages[-1].content or messages[-1].images or messages[-1].role == "tool"):
            column = f" in column {self.prompt!r}" if isinstance(self.prompt, str) else ""
            raise BadRow(f"the prompt{column} is empty. Fill it in or remove the row.")
        answer, target, rest = self._lesson(row, given, rest, options)
        if options and self.lists_choices:
            last = max(index for index, turn in enumerate(messages) if turn.role == "user")
            listed = f"{messages[last].content}\n{options.listed()}".strip()
            messages[last] = messages[last].model_copy(update={"content": listed})
        if self.system is not None:
            messages = [*self._system_turns, *(m for m in messages if m.role != "system")]
        elif self.system_column and messages[0].role != "system" and (own := as_text(row.get(self.system_column))):
            messages.insert(0, Message(role="system", content=own))
        tools = tool_schemas(row.get(self.tools)) if self.tools else ()
        if tools is None and any(turn.tool_calls for turn in turns):
            raise BadRow("not a list of tool schemas. Give each a `name` and `parameters`.", self.tools)
        return Example(
            messages=tuple(messages),
            answer=answer,
            target=target,
            row=without_bytes(row) if self.table.may_hold_bytes or pictures else row,
            place=place,
            demonstration=tuple(rest),
            tools=tools or (),
            choices=options.texts if options else (),
            is_chat=is_chat,
        )

    def _pictures(self, row: Row, images: Images) -> RowImages:
        given = unpacked(cell(row, self.image_column)) if self.image_column else None
        try:
            return RowImages(
                images, [images.name(one) for one in (given if isinstance(given, list) else [given]) if one]
            )
        except BadRow as error:
            raise BadRow(str(error), self.image_column) from None

    def _turns(self, row: Row, options: Options | None, pictures: RowImages | None) -> tuple[list[Message], bool]:
        given: Any
        if isinstance(self.prompt, Template):
            texts = self.prompt.texts(row) | ({CHOICES: options.listed()} if options and not self.lists_choices else {})
            has_content = any(texts.values()) or (pictures and pictures.waiting) or (options and not texts)
            given = fill(self.prompt.text, texts) if has_content else ""
        else:
            given = unpacked(cell(row, self.prompt)) if self.prompt_is_json else cell(row, self.prompt)
        is_chat = isinstance(given, list)
        try:
            turns = read_turns(given, pictures) if is_chat else [Message(role="user", content=as_text(given))]
            return with_pictures(turns, pictures) if pictures else turns, is_chat
        except BadRow as error:
            raise BadRow(str(error), self.prompt if isinstance(self.prompt, str) else None) from None

    def _answer(self, row: Row, pictures: RowImages | None) -> tuple[str, list[Message]]:
        """The answer column's text, or its turns where they call tools."""
        given = cell(row, self.answer) if self.answer else None
        try:
            if isinstance(given, list) and given and all(isinstance(one, dict) and "role" in one for one in given):
                if any(one.get("tool_calls") for one in given):
                    return "", read_turns(given, pictures)
                if len(given) == 1:
                    return read_turns(given, pictures)[0].content.strip(), []
            reply = last_reply(given) if str(self.answer).strip().casefold() == CHOSEN else None
            return as_text(given) if reply is None else reply, []
        except BadRow as error:
            raise BadRow(str(error), self.answer) from None

    def _lesson(
        self, row: Row, given: str, rest: list[Message], options: Options | None
    ) -> tuple[str, str, list[Message]]:
        """The answer, the target and the demonstration."""
        calls = rest[-1].tool_calls if rest else ()
        reply = calls_as_text(calls) if calls else rest[-1].content.strip() if rest else ""
        demonstration = rest if calls or len(rest) > 1 else []
        answer, target = _gold(given or reply), reply if demonstration else given or reply
        if options and answer:
            letter = options.letter(answer, self.gold_forms)
            # Working stays, and ends in the letter too.
            target = target if demonstration else target.removesuffix(answer) + letter
            answer = letter
        if self.target:
            texts = self.target.texts(row)
            if not (target := fill(self.target.text, texts)) or (texts and not any(texts.values())):
                raise BadRow("the `target` is empty. Fill it in or remove the row.")
            demonstration = [*rest[:-1], Message(role="assistant", content=target)] if len(rest) > 1 else []
        return answer, target, demonstration


def _gold(text: str) -> str:
    """GSM8K's convention: the working, then the gold on a last line of its own."""
    last_line = text.rpartition("\n")[2]
    return last_line.removeprefix("#### ").strip() if last_line.startswith("#### ") else text
