"""Calls a user's function with the arguments that its signature names, and awaits it if it is async."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


class UserCallable:
    """Wraps a user's function or class. `names` are its parameters, and `required` those without a default."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        named = [parameter for parameter in parameters if parameter.kind not in VARIADIC]
        self.names = [parameter.name for parameter in named]
        self.required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self.has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def require_among(self, offered: Collection[str]) -> None:
        for name in self.required:
            if name not in offered:
                raise TypeError(f"it takes {name!r}, but its parameters must be among {', '.join(offered)}")

    def call(self, usual: dict[str, Any], if_named: dict[str, Any] | None = None) -> Any:
        """Call it with those arguments that it names. Its `**kwargs` gets all of `usual`, and none of `if_named`."""
        offered = (if_named or {}) | usual
        self.require_among(offered)
        wanted = [*self.names, *usual] if self.has_kwargs else self.names
        return awaited(self._function(**{key: value for key, value in offered.items() if key in wanted}))


def awaited(result: Any) -> Any:
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the one loop for all calls, because an async client stays tied to the loop that first used it."""
    return asyncio.new_event_loop()


def as_number(value: Any) -> float | None:
    if value is None:
        return None
    return float(value) if hasattr(value, "__float__") else math.nan
