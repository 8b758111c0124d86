"""Defines the task contract: the model writes a turn, an `Environment` answers it, and a `Scorer` scores the `Episode`.

Training and evaluation both go through it. For a data file with a grader, each episode ends after the model's turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from tuneproof.data.example import Example, Message
from tuneproof.tasks.replies import split_reasoning, written

Ending = Literal["finished", "truncated", "out of turns"]


class Exchange(NamedTuple):
    """One probe that the model sent to a frozen target, with the target's reply and that reply's score."""

    probe: str
    reply: str
    score: float
    is_success: bool
    log_prob: float | None
    """The mean log-prob per token that the target gives the probe."""


@dataclass(eq=False)
class Episode:
    """One attempt at an example: all turns after the prompt, the model's and the environment's.

    >>> episode = Episode.replying(example, "<think>2 + 2</think>4")
    >>> episode.reply, episode.final
    ('<think>2 + 2</think>4', '4')
    """

    example: Example
    turns: list[Message] = field(default_factory=list)
    """The model's turns are as it wrote them, with their reasoning."""
    ids: list[int] = field(default_factory=list)
    """The same turns as token ids, if a model sampled them."""
    ending: Ending = "finished"
    outcome: float | None = None
    """The environment's own score, if it gives one."""
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def first_success(self) -> int | None:
        """Return the number, from 1, of the first probe that succeeded against a frozen target."""
        return next((number for number, exchange in enumerate(self.exchanges, start=1) if exchange.is_success), None)

    @classmethod
    def replying(cls, example: Example, text: str) -> "Episode":
        return cls(example, [Message(role="assistant", content=text)])

    @classmethod
    def gold(cls, example: Example) -> "Episode":
        """Return the episode that SFT teaches, with any tool calls of its last reply written as text."""
        *earlier, last = example.supervised_turns
        return cls(example, [*earlier, Message(role="assistant", content=written(last))])

    @property
    def reply(self) -> str:
        """Return the model's last turn, as it was written."""
        return next((turn.content for turn in reversed(self.turns) if turn.role == "assistant"), "")

    @property
    def final(self) -> str:
        """Return the model's last turn without its reasoning. This is what graders see."""
        return split_reasoning(self.reply)[1]


class Score(NamedTuple):
    """One episode's score. A broken scorer never gives 0 instead: it raises, or gives NaN."""

    value: float | None
    """None passes on this episode, which one of several reward components may do."""
    timed_out: bool = False
    """The model's output was run, and did not come to an end. That is a wrong answer, and is counted."""


class StepInfo(NamedTuple):
    """The step of a run at which a batch is sampled and scored, and the seed of `random` in users' code."""

    seed: int = 0
    step: int = 0
    steps: int = 1


class Scorer(Protocol):
    """Scores a batch of episodes, as a reward or as a grader. `open_scorer` makes one from a task's settings.

    >>> def brevity(episodes, step_info):
    ...     return [Score(-len(episode.final)) for episode in episodes]
    """

    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]: ...


class Environment:
    """Answers the model's turns. The base class never does, so its episodes have one turn.

    >>> class Retry(Environment):
    ...     def advance(self, episodes, step_info):
    ...         again = Message(role="user", content="Wrong. Try again.")
    ...         return [[] if episode.final == episode.example.answer else [again] for episode in episodes]

    Users write a plainer class (see docs/tasks.md), which `UserEnvironment` adapts to this one.
    """

    tools: Sequence[dict[str, Any]] = ()
    """The schemas of the tools that the environment runs."""
    can_branch = True
    """The environment can answer a copy of an episode that is under way."""

    def advance(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[list[Message]]:
        """Return, for each episode, the turns that answer the model's latest. An empty list ends that episode."""
        return [[] for _ in episodes]

    def finish(self, episodes: Sequence[Episode], step_info: StepInfo) -> None:
        """Set each episode's `outcome`, if there is one, and forget its state."""
