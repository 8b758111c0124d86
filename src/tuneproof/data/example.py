"""Defines `Example`, one item of a task whatever its source, and the file in which a data stage hands examples on."""

import hashlib
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, starmap
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any, Literal, overload

from tuneproof.data.notes import read_note
from tuneproof.storage import Frozen, added_later, digest

EXAMPLES, IMAGES = "examples.jsonl", "images"
PLACES = "places.json"
"""The file that says where each example stands in its source today. That changes no result, so no receipt lists it."""
THOUGHT_END = "</think>"
"""In a reply, what comes before this is reasoning."""


class ToolCall(Frozen):
    name: str
    arguments: dict[str, Any]


class Message(Frozen):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    """An assistant turn's calls. The tool turns after it hold their results, in the same order."""
    images: tuple[str, ...] = ()
    """Files in the data stage's IMAGES folder, named by their content. They are shown before the text."""
    is_taught: bool = added_later(True)
    """SFT puts no loss on a reply that the data gives the weight 0."""

    def as_chat(self) -> dict[str, Any]:
        """Return the turn as chat templates and other libraries' reward functions take it."""
        calls = [{"type": "function", "function": call.plain()} for call in self.tool_calls]
        return {"role": self.role, "content": self.content} | ({"tool_calls": calls} if calls else {})


class Example(Frozen):
    messages: tuple[Message, ...]
    """The turns of the prompt."""
    answer: str
    """The gold that graders compare with. It is empty if the source has none."""
    target: str
    """The last reply that SFT teaches: the answer, or the working that ends in it."""
    row: dict[str, Any]
    """The source's own fields, which users' reward functions may read."""
    place: str
    """Where the example stands in its source, such as "line 12"."""
    demonstration: tuple[Message, ...] = ()
    """All turns after the prompt, if there is more to them than the text of `target`."""
    tools: tuple[dict[str, Any], ...] = ()
    """The row's own tool schemas, each as {"type": "function", "function": {...}}."""
    choices: tuple[str, ...] = ()
    """The options of a multiple-choice item, whose `answer` is then a capital letter."""
    is_chat: bool = False
    """The source gave the prompt as turns, not as text."""
    alternatives: tuple[str, ...] = ()
    """Further golds beside `answer`, any of which is right."""
    counts_as: str | None = None
    """The id that a held-out example shares with its copies, if they are spelt otherwise."""

    @property
    def references(self) -> tuple[str, ...]:
        """Return every gold: `answer`, then the alternatives."""
        return (self.answer, *self.alternatives)

    @property
    def prompt(self) -> str:
        return next(message.content for message in reversed(self.messages) if message.role == "user")

    @property
    def supervised_turns(self) -> tuple[Message, ...]:
        """Return the turns that SFT teaches after the prompt. The first and the last are the assistant's."""
        return self.demonstration or (Message(role="assistant", content=self.target),)

    @property
    def id(self) -> str:
        """Return the name of the item that this example is scored as."""
        return self.counts_as or self.prompt_id

    @property
    def prompt_id(self) -> str:
        turns = [[message.role, message.content, *_extras(message)] for message in self.messages]
        return digest([*turns, {"tools": self.tools}] if self.tools else turns)[:16]

    @property
    def content_key(self) -> str:
        """Return a hash that is equal for prompts that differ only in case, spacing, Unicode form or system message."""
        messages = [message for message in self.messages if message.role != "system"]
        if len(messages) == 1 and not (self.tools or messages[0].images or messages[0].tool_calls):
            return text_key(messages[0].content)
        turns = [folded(message.content).split() + _extras(message) for message in messages]
        return digest([*turns, {"tools": self.tools}] if self.tools else turns)

    def without_gold(self) -> "Example":
        return self.replace(answer="", target="", demonstration=(), alternatives=())

    def line(self) -> bytes:
        """Return the example's line in the EXAMPLES file."""
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True) + b"\n"


def text_key(text: str) -> str:
    """Return the content key of one turn of text. It is `digest([words])`, without encoding each word on its own."""
    words = folded(text)
    listed = encode_basestring_ascii(words).replace(" ", '","') if words else ""
    return hashlib.sha256(f"[[{listed}]]".encode()).hexdigest()


@lru_cache(maxsize=64)  # Splitting asks for each text twice in a row, and for a system message in every row.
def folded(text: str) -> str:
    """Return the text in one letter case and Unicode form, with single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _extras(message: Message) -> list[Any]:
    """Return what a turn's images and calls add to a hash. Plain text adds nothing, or every split would move."""
    if not (message.images or message.tool_calls):
        return []
    return [{"images": message.images, "tool_calls": [[call.name, call.arguments] for call in message.tool_calls]}]


class LazyExamples(Sequence[Example]):
    """Examples that are made only when it is asked for, so that a large split stays on disk."""

    def __init__(self, size: Callable[[], int], make: Callable[[int], Example]) -> None:
        self._size, self._make = size, make

    def __len__(self) -> int:
        return self._size()

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        positions = range(len(self))[index]
        return list(map(self._make, positions)) if isinstance(positions, range) else self._make(positions)


class StoredExamples(LazyExamples):
    """A file of examples. Going through them all needs no index of its lines."""

    def __init__(self, path: Path) -> None:
        super().__init__(lambda: len(self._offsets) - 1, self._read)
        self._path = path

    @cached_property
    def _offsets(self) -> Sequence[int]:
        with self._path.open("rb") as lines:
            return array("q", accumulate(map(len, lines), initial=0))

    @cached_property
    def _places(self) -> list[str]:
        return read_places(self._path.parent)

    def _parsed(self, index: int, line: bytes) -> Example:
        example = Example.model_validate_json(line)
        has_moved = index < len(self._places) and self._places[index] != example.place
        return example.replace(place=self._places[index]) if has_moved else example

    def _read(self, position: int) -> Example:
        with self._path.open("rb") as file:
            file.seek(self._offsets[position])
            return self._parsed(position, file.readline())

    def __iter__(self) -> Iterator[Example]:
        with self._path.open("rb") as lines:
            yield from starmap(self._parsed, enumerate(lines))


def write_examples(folder: Path, examples: Iterable[Example]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / EXAMPLES).open("wb") as file:
        file.writelines(example.line() for example in examples)


def read_places(folder: Path) -> list[str]:
    return read_note(folder / PLACES) or []


def read_examples(folder: Path) -> Sequence[Example]:
    return StoredExamples(folder / EXAMPLES)


def with_images_in(folder: Path | str, example: Example) -> Example:
    def located(turn: Message) -> Message:
        return turn.replace(images=tuple(str(Path(folder, name)) for name in turn.images))

    return example.replace(messages=tuple(map(located, example.messages)))
