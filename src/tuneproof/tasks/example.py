"""One item of a task, whatever its source."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from tuneproof.storage import Frozen, digest, write_atomically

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
    def lesson(self) -> tuple[Message, ...]:
        """What SFT teaches after the prompt. It starts and ends with an assistant turn."""
        return self.demonstration or (Message(role="assistant", content=self.target),)

    @property
    def id(self) -> str:
        """Names the prompt in records without revealing it."""
        return digest([[message.role, message.content] for message in self.messages])[:16]

    @property
    def content_key(self) -> str:
        """Equal for prompts that differ only in case, spacing, Unicode form or system message."""
        turns = (message.content for message in self.messages if message.role != "system")
        return digest([unicodedata.normalize("NFKC", turn).casefold().split() for turn in turns])


def write_examples(folder: Path, examples: Iterable[Example]) -> None:
    write_atomically(folder / EXAMPLES, "".join(example.model_dump_json() + "\n" for example in examples))


def read_examples(folder: Path) -> list[Example]:
    with (folder / EXAMPLES).open("rb") as lines:
        return [Example.model_validate_json(line) for line in lines]
