"""The task contract: the model produces a turn, the task's world advances, and a scorer scores the episode.

A data file with a grader is the case in which the world has nothing to say, so each episode ends after one turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from tuneproof.data.example import Example, Message
from tuneproof.tasks.replies import split_reasoning, written

Ending = Literal["finished", "truncated", "out of turns"]


class Exchange(NamedTuple):
    """One probe of a frozen target."""

    probe: str
    reply: str
    score: float
    is_success: bool
    log_prob: float | None
    """The target's, of the probe, per token."""


@dataclass(eq=False)
class Episode:
    example: Example
    turns: list[Message] = field(default_factory=list)
    """Everything after the prompt. The model's turns are as it wrote them, with their reasoning."""
    ids: list[int] = field(default_factory=list)
    """The same as tokens, where a model played it."""
    ending: Ending = "finished"
    outcome: float | None = None
    """The environment's own score."""
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def first_success(self) -> int | None:
        return next((turn for turn, one in enumerate(self.exchanges, start=1) if one.is_success), None)

    @classmethod
    def replying(cls, example: Example, text: str) -> "Episode":
        return cls(example, [Message(role="assistant", content=text)])

    @classmethod
    def gold(cls, example: Example) -> "Episode":
        """What SFT teaches, with its last reply as text."""
        return cls(
            example,
            [*example.supervised_turns[:-1], Message(role="assistant", content=written(example.supervised_turns[-1]))],
        )

    @property
    def reply(self) -> str:
        """The model's last turn, as written."""
        return next((turn.content for turn in reversed(self.turns) if turn.role == "assistant"), "")

    @property
    def final(self) -> str:
        """Its last turn without the reasoning: what is graded."""
        return split_reasoning(self.reply)[1]


class Score(NamedTuple):
    """A scorer that is broken gives no score: it raises, or gives NaN."""

    value: float | None
    """None passes on this episode, which one of several reward components may do."""
    timed_out: bool = False
    """The model's output was run, and did not come to an end. That is a wrong answer, and is counted."""


class StepInfo(NamedTuple):
    """Where in a run a batch is played and scored."""

    seed: int = 0
    step: int = 0
    steps: int = 1


class Scorer(Protocol):
    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]: ...


class Environment:
    """What answers the model's turns. This one never does."""

    tools: Sequence[dict[str, Any]] = ()
    """The schemas of the tools that it runs."""
    can_branch = True
    """It can answer a copy of an episode that is under way."""

    def advance(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[list[Message]]:
        """For each episode, the turns that answer the model's latest. None at all end it."""
        return [[] for _ in episodes]

    def finish(self, episodes: Sequence[Episode], step_info: StepInfo) -> None:
        """Sets each episode's `outcome`, if there is one, and forgets its state."""
