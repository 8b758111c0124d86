"""One item of a task, whatever its source."""

import hashlib
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any, Literal, overload

from tuneproof.storage import Frozen, digest

EXAMPLES, IMAGES = "examples.jsonl", "images"


class ToolCall(Frozen):
    name: str
    arguments: dict[str, Any]


class Message(Frozen):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    """Of an assistant turn. The tool turns after it hold their results, in the same order."""
    images: tuple[str, ...] = ()
    """Files in the data stage's IMAGES folder, each named by its content. They are shown before the text."""

    def as_chat(self) -> dict[str, Any]:
        """As chat templates and other libraries' reward functions take a turn."""
        calls = [{"type": "function", "function": call.plain()} for call in self.tool_calls]
        return {"role": self.role, "content": self.content} | ({"tool_calls": calls} if calls else {})


class Example(Frozen):
    messages: tuple[Message, ...]
    """The prompt."""
    answer: str
    """The gold that graders compare with; empty if the source has none."""
    target: str
    """The last reply that SFT teaches: the answer, or the working that ends in it."""
    row: dict[str, Any]
    """The source's own fields, for users' reward functions."""
    place: str
    """Where it stands in its source, such as "line 12"."""
    demonstration: tuple[Message, ...] = ()
    """Every turn after the prompt, where there is more to them than the text of `target`."""
    tools: tuple[dict[str, Any], ...] = ()
    """The row's own tool schemas, each as {"type": "function", "function": {...}}."""
    choices: tuple[str, ...] = ()
    """The options of a multiple-choice item, whose `answer` is then a capital letter."""
    is_chat: bool = False
    """The source gave the prompt as turns, not as text."""

    @property
    def prompt(self) -> str:
        return next(message.content for message in reversed(self.messages) if message.role == "user")

    @property
    def supervised_turns(self) -> tuple[Message, ...]:
        """What SFT teaches after the prompt. It starts and ends with an assistant turn."""
        return self.demonstration or (Message(role="assistant", content=self.target),)

    @property
    def id(self) -> str:
        """Names the prompt in records without revealing it."""
        turns = [[message.role, message.content, *_extras(message)] for message in self.messages]
        return digest([*turns, {"tools": self.tools}] if self.tools else turns)[:16]

    @property
    def content_key(self) -> str:
        """Equal for prompts that differ only in case, spacing, Unicode form or system message."""
        said = [message for message in self.messages if message.role != "system"]
        if len(said) == 1 and not (self.tools or said[0].images or said[0].tool_calls):
            return text_key(said[0].content)
        turns = [_words(message.content) + _extras(message) for message in said]
        return digest([*turns, {"tools": self.tools}] if self.tools else turns)

    def line(self) -> bytes:
        """As it is stored."""
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True) + b"\n"


def text_key(text: str) -> str:
    """The content key of one turn of text: `digest([words])`, without encoding each word on its own."""
    listed = encode_basestring_ascii(" ".join(words)).replace(" ", '","') if (words := _words(text)) else ""
    return hashlib.sha256(f"[[{listed}]]".encode()).hexdigest()


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().split()


def _extras(message: Message) -> list[Any]:
    """Nothing for plain text, whose ids are in published records."""
    if not (message.images or message.tool_calls):
        return []
    return [{"images": message.images, "tool_calls": [[call.name, call.arguments] for call in message.tool_calls]}]


class StoredExamples(Sequence[Example]):
    """Parses an example only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _offsets(self) -> Sequence[int]:
        with self._path.open("rb") as lines:
            return array("q", accumulate(map(len, lines), initial=0))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        with self._path.open("rb") as file:
            file.seek(self._offsets[range(len(self))[index]])
            return Example.model_validate_json(file.readline())

    def __iter__(self) -> Iterator[Example]:
        with self._path.open("rb") as lines:
            yield from map(Example.model_validate_json, lines)


def write_examples(folder: Path, examples: Iterable[Example]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / EXAMPLES).open("wb") as file:
        file.writelines(example.line() for example in examples)


def read_examples(folder: Path) -> Sequence[Example]:
    return StoredExamples(folder / EXAMPLES)
