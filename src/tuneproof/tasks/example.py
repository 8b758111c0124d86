"""One item of a task, whatever its source."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from tuneproof.storage import Frozen, digest, write_atomically

EXAMPLES = "examples.jsonl"


class Message(Frozen):
    role: Literal["system", "user", "assistant"]
    content: str


class Example(Frozen):
    messages: tuple[Message, ...]
    answer: str
    """The gold that graders compare with; empty if the source has none."""
    target: str
    """What SFT teaches: the answer, or the working that ends in it."""
    row: dict[str, Any]
    """The source's own fields, for users' reward functions."""
    place: str
    """Where it stands in its source, such as "line 12"."""

    @property
    def prompt(self) -> str:
        return self.messages[-1].content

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
