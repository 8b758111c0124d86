"""Defines what each library's adapter gives handler.py."""

from collections.abc import Iterator, Sequence
from typing import Any

Row = dict[str, Any]
"""An example's `messages` and `answer`, and the `fields` from which the adapter starts its episodes."""
PLAIN_REWARDS = (0.0, 1.0)


class Unfit(Exception):
    """The environment cannot be used here. The message says why, and what to do."""


class Attempt:
    """One episode that is under way. The base class has one turn, which only `finish` looks at."""

    def step(self, reply: str) -> str | None:
        """Return what the environment says to a turn that calls no tool. None ends the episode."""
        return None

    def call(self, name: str, arguments: dict[str, Any]) -> str | None:
        """Return a tool's result. None ends the episode."""
        return None

    def finish(self, reply: str, is_truncated: bool) -> float | None:
        """Return the episode's reward, or None if the model never acted. `reply` is its last turn as written."""
        raise NotImplementedError


class Adapter:
    tools: Sequence[dict[str, Any]] = ()

    def splits(self) -> list[str]:
        """Return which of "train" and "test" the environment has rows for."""
        return ["train"]

    def rows(self, split: str, episodes: int) -> Iterator[Row]:
        """Yield a split's rows. Only an environment that has no end of them heeds `episodes`."""
        raise NotImplementedError

    def opened(self, row: Row, seed: int) -> Row:
        """Return the row of an episode that a row of the user's own data starts."""
        raise NotImplementedError

    def start(self, fields: dict[str, Any]) -> Attempt:
        raise NotImplementedError

    def reward_range(self, fields: dict[str, Any]) -> tuple[float, float]:
        """Return the rewards that count as 0 and as 1, unless the task gives its own."""
        return PLAIN_REWARDS


def range_of(weights: Sequence[float]) -> tuple[float, float]:
    """Return the range of a weighted sum of rewards from 0 to 1. A sum that stays within those is left as it is."""
    return sum(weight for weight in weights if weight < 0), max(1.0, sum(weight for weight in weights if weight > 0))


def text_turns(prompt: Any) -> list[dict[str, str]]:
    """Return a verifiers prompt, which is a text or a list of turns, as turns of text that end in the user's."""
    if not prompt:
        raise Unfit("its tasks have no prompt, so something else must open the conversation. Use a one-turn one.")
    turns = []
    for turn in [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
        content = turn.get("content") or ""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if turn.get("tool_calls") or any(part.get("type") != "text" for part in parts):
            raise Unfit("its prompts hold images, sound or tool calls. Use an environment whose prompts are text.")
        turns.append({"role": turn["role"], "content": "\n".join(part["text"] for part in parts)})
    if turns[-1]["role"] != "user":
        raise Unfit("its prompts do not end in a turn of the user's. Use an environment whose prompts do.")
    return turns
