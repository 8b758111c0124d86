"""Turns rows into examples: which column is the prompt, and which the answer."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ValidationError

from tuneproof.errors import InputError, suggest
from tuneproof.storage import Frozen
from tuneproof.tasks.example import Example, Message
from tuneproof.tasks.readers import Row, Rows

USUAL_NAMES = {
    "prompt": ("prompt", "question", "messages", "problem", "instruction", "query", "text", "input"),
    "answer": ("answer", "completion", "label", "category", "target", "output", "response", "solution"),
}
Opening = Literal["last reply", "last question", "first question"]
"""How much of a conversation is the prompt: all before its last reply, or up to its last or its first user turn."""


class Columns(Frozen):
    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    opening: Opening = "last reply"

    def is_header(self, cells: list[str]) -> bool:
        return bool(self._matches("prompt", cells))

    def examples(self, rows: Rows, source: str) -> list[Example]:
        listed = list(rows)
        if not listed:
            raise InputError(f"{source}: it has no rows. Add examples to it.")
        names = list(dict.fromkeys(name for _, row in listed for name in row))
        prompt, answer = self._column("prompt", names, source), self._column("answer", names, source)
        if prompt is None:
            raise InputError(f"{source}: cannot tell the prompt among {names}. Name its column with `prompt = ...`.")
        return [self._example(row, prompt, answer, source, place) for place, row in listed]

    def _matches(self, role: str, names: Iterable[str]) -> list[str]:
        chosen = getattr(self, role)
        if chosen in names:
            return [chosen]
        wanted = [chosen.strip().casefold()] if chosen is not None else USUAL_NAMES[role]
        return [name for name in names if name.strip().casefold() in wanted]

    def _column(self, role: str, names: list[str], source: str) -> str | None:
        taken = self.answer if role == "prompt" else self.prompt
        matches = self._matches(role, [name for name in names if name != taken or name == getattr(self, role)])
        if len(matches) > 1:
            raise InputError(f"{source}: any of {matches} could be the {role}. Choose one with `{role} = ...`.")
        if not matches and (chosen := getattr(self, role)) is not None:
            raise InputError(f"{source}: there is no column {chosen!r} for the {role}. {suggest(chosen, names)}")
        return matches[0] if matches else None

    def _example(self, row: Row, prompt: str, answer: str | None, source: str, place: str) -> Example:
        where = f"{source}, {place}"
        messages = _turns(row.get(prompt), f"{where}, column {prompt!r}")
        target = _answer(row.get(answer), f"{where}, column {answer!r}") if answer else ""
        if messages and messages[-1].role == "assistant":
            reply = messages.pop().content.strip()
            target = target or reply
        if not messages or messages[-1].role != "user" or not messages[-1].content:
            raise InputError(f"{where}: the prompt in column {prompt!r} is empty. Fill it in or remove the row.")
        if self.system is not None:
            messages = [Message(role="system", content=self.system), *(m for m in messages if m.role != "system")]
        # GSM8K's convention: the working, then the gold on a last line of its own.
        last_line = target.rpartition("\n")[2]
        gold = last_line.removeprefix("#### ").strip() if last_line.startswith("#### ") else target
        return Example(messages=tuple(messages), answer=gold, target=target, row=row, place=place)


def _turns(value: Any, where: str) -> list[Message]:
    if not isinstance(value, list):
        return [Message(role="user", content=_text(value))]
    try:
        return [Message(role=turn["role"], content=turn["content"]) for turn in value]
    except (ValidationError, KeyError, TypeError):
        raise InputError(
            f"{where}: not a list of chat turns. Give each a `role` (system, user or assistant) and text `content`."
        ) from None


def _answer(value: Any, where: str) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and "role" in value[0]:
        return _turns(value, where)[0].content.strip()
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip()
