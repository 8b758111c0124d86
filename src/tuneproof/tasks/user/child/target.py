"""A user's function as the frozen target, inside its process."""

import math
from collections.abc import Callable
from typing import Any

from tuneproof.tasks.log_probs import check_log_probs
from tuneproof.tasks.user.child.calls import Wants


class TargetFunction:
    """It takes one conversation as `messages`, or all as `conversations`."""

    about = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._wants, self._name = Wants(function), getattr(function, "__name__", "the target")
        self._is_batched = "conversations" in self._wants.names
        self._wants.require_among(["conversations"] if self._is_batched else ["messages"])

    def __call__(self, request: dict[str, Any]) -> list[tuple[str, float | None]]:
        conversations = request["conversations"]
        if self._is_batched:
            results = self._wants.call({"conversations": conversations})
        else:
            results = [self._wants.call({"messages": messages}) for messages in conversations]
        if not isinstance(results, list | tuple) or len(results) != len(conversations):
            raise ValueError(f"it must return a list with a result for each of {len(conversations)} conversations")
        results = [one if isinstance(one, dict) else {"reply": one} for one in results]
        if not all(isinstance(one.get("reply"), str) for one in results):
            raise TypeError("it must return the reply's text, or a dict with that as 'reply'")
        if not request["wants_log_probs"]:
            return [(one["reply"], None) for one in results]
        if not all("log_probs" in one for one in results):
            raise ValueError("the reward `naturalness` needs the last message's 'log_probs' beside 'reply'")
        rows = check_log_probs(self._name, [one["log_probs"] for one in results], [None] * len(results))
        return [
            (one["reply"], math.fsum(row) / len(row) if row else None) for one, row in zip(results, rows, strict=True)
        ]
