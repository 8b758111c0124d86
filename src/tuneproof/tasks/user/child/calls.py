"""Calling users' functions with the arguments that they want."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection
from functools import cache
from typing import Any


class Wants:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self.names = [one.name for one in named]
        self.required = [one.name for one in named if one.default is one.empty]
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)

    def require_among(self, offered: Collection[str]) -> None:
        for name in self.required:
            if name not in offered:
                raise TypeError(f"it takes {name!r}, but its parameters must be among {', '.join(offered)}")

    def call(self, usual: dict[str, Any], if_named: dict[str, Any] | None = None) -> Any:
        """`**kwargs` gets the usual arguments only."""
        self.require_among(offered := (if_named or {}) | usual)
        wanted = {
            key: value for key, value in offered.items() if key in self.names or (self._takes_all and key in usual)
        }
        return settled(self._function(**wanted))


def settled(result: Any) -> Any:
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, because an async client stays tied to the loop that first used it."""
    return asyncio.new_event_loop()


def as_number(value: Any) -> float | None:
    return None if value is None else float(value) if hasattr(value, "__float__") else math.nan
