"""What a task says about its columns, as recipes hold it. The readers that act on it are in shapes/."""

from typing import Literal

from pydantic import Field

from tuneproof.storage import Frozen, added_later

GoldForm = Literal["letter", "text", "index0", "index1"]
Opening = Literal["last reply", "last question", "first question"]
"""The prompt is all of a conversation before its last reply, or all up to its last or its first user turn."""


class Condition(Frozen):
    one_of: tuple[str, ...] | None = None
    none_of: tuple[str, ...] = ()
    min: float | None = None
    max: float | None = None


class Columns(Frozen):
    """What a task says about its columns (see docs/data.md). `ColumnFinder` detects whatever it leaves open."""

    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    opening: Opening = "last reply"
    template: str | None = None
    target: str | None = None
    choices: str | tuple[str, ...] | None = None
    answer_is: GoldForm | None = None
    images: bool | str = False
    filter: dict[str, Condition] = Field(default_factory=dict)
    lists_are_references: bool = added_later(False)
    """An answer that lists texts gives several golds. Otherwise the list itself is the answer, as JSON text."""
    is_unlabelled: bool = added_later(False)
    """The source may lack the `answer` column, and its examples get no gold, whatever it holds."""
