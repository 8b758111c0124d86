"""Calls a user's function that is a task's frozen target, as `TargetEnvironment` in the parent process asks."""

import math
from collections.abc import Callable
from typing import Any

from tuneproof.tasks.log_probs import check_log_probs
from tuneproof.tasks.user.child.calls import UserCallable


class TargetHandler:
    """Calls a function that takes a conversation as `messages`, or all of them as `conversations`."""

    description = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = UserCallable(function)
        self._name = getattr(function, "__name__", "the target")
        self._is_batched = "conversations" in self._function.names
        self._function.require_among(["conversations"] if self._is_batched else ["messages"])

    def __call__(self, request: dict[str, Any]) -> list[tuple[str, float | None]]:
        conversations = request["conversations"]
        if self._is_batched:
            results = self._function.call({"conversations": conversations})
        else:
            results = [self._function.call({"messages": messages}) for messages in conversations]
        if not isinstance(results, list | tuple) or len(results) != len(conversations):
            raise ValueError(f"it must return a list with a result for each of {len(conversations)} conversations")
        results = [result if isinstance(result, dict) else {"reply": result} for result in results]
        if not all(isinstance(result.get("reply"), str) for result in results):
            raise TypeError("it must return the reply's text, or a dict with that as 'reply'")
        if not request["wants_log_probs"]:
            return [(result["reply"], None) for result in results]
        if not all("log_probs" in result for result in results):
            raise ValueError("the reward `naturalness` needs the last message's 'log_probs' beside 'reply'")
        rows = check_log_probs(self._name, [result["log_probs"] for result in results], [None] * len(results))
        means = [math.fsum(row) / len(row) if row else None for row in rows]
        return [(result["reply"], mean) for result, mean in zip(results, means, strict=True)]
