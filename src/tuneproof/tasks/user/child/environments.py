"""Runs users' tools and environments, as `UserEnvironment` in the parent process asks."""

import inspect
import json
import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, get_type_hints

from tuneproof.tasks.time_limit import OutOfTime, time_limit
from tuneproof.tasks.user.child.calls import VARIADIC, UserCallable, as_number, awaited

EXAMPLE_FIELDS = ("row", "answer", "prompt")
NOT_TOOLS = ("step", "score")
MAX_RESULT_CHARACTERS = 100_000


class Tool:
    """A function that the model may call. Its parameter `row`, if it has one, is filled in for the model."""

    def __init__(self, function: Callable[..., Any], is_method: bool) -> None:
        from pydantic import ConfigDict, Field, create_model

        self._function, self._is_method = function, is_method
        hints = get_type_hints(function, include_extras=True)
        doc = inspect.getdoc(function) or ""
        parameters = list(inspect.signature(function).parameters.values())[1 if is_method else 0 :]
        self._wants_row = any(parameter.name == "row" for parameter in parameters)
        notes = dict(re.findall(r"^\s+(\w+)(?: \([^)]*\))?: +(.+)$", doc, re.MULTILINE))
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(parameters):
            if parameter.name != "row" and parameter.kind not in VARIADIC:
                default = ... if parameter.default is parameter.empty else parameter.default
                # The name is an alias, since a parameter may be called `json` or `schema`.
                field = Field(default, alias=parameter.name, description=notes.get(parameter.name))
                fields[f"field_{index}"] = (hints.get(parameter.name, Any), field)
        self._arguments = create_model("arguments", __config__=ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        del schema["additionalProperties"]
        summary = " ".join(re.split(r"^(?:Args|Returns|Raises):", doc, flags=re.MULTILINE)[0].split())
        self.description = {"name": function.__name__, "description": summary, "parameters": schema}

    def __call__(self, arguments: dict[str, Any], instance: Any, row: dict[str, Any]) -> str:
        from pydantic import ValidationError

        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            return "Error: " + "; ".join(problems)
        keywords = {str(self._arguments.model_fields[name].alias): value for name, value in checked}
        if self._wants_row:
            keywords["row"] = row
        result = self._function(instance, **keywords) if self._is_method else self._function(**keywords)
        return _text(awaited(result))


class EnvironmentHandler:
    """A task's tool functions and its environment class, of which each episode gets an instance."""

    def __init__(self, *parts: Any) -> None:
        self._environment = next(filter(inspect.isclass, parts), None)
        tools = [Tool(part, is_method=False) for part in parts if part is not self._environment]
        if self._environment:
            UserCallable(self._environment).require_among(EXAMPLE_FIELDS)
            for name, method in inspect.getmembers(self._environment, inspect.isfunction):
                is_static = isinstance(inspect.getattr_static(self._environment, name), staticmethod)
                if not name.startswith("_") and name not in NOT_TOOLS:
                    tools.append(Tool(method, is_method=not is_static))
        self._tools = {str(tool.description["name"]): tool for tool in tools}
        if len(self._tools) < len(tools):
            raise ValueError("two tools have the same name")
        self._instances: dict[int, Any] = {}
        schemas = [{"type": "function", "function": tool.description} for tool in tools]
        self.description = {"tools": schemas, "has_score": hasattr(self._environment, "score")}

    def __call__(self, request: dict[str, Any]) -> Any:
        """Carry out the request's action for one episode: "call" a tool, "step", or "finish" and give the score."""
        key = request["episode"]
        if key not in self._instances:
            self._instances[key] = self._environment and UserCallable(self._environment).call(request["example"])
        instance = self._instances[key]
        random.seed(f"{request['seed']}/{request['turn']}")
        if request["action"] == "call":
            return self._call(instance, request["example"]["row"], **request["details"])
        if request["action"] == "step":
            observation = awaited(instance.step(request["details"]["reply"])) if hasattr(instance, "step") else None
            return None if observation is None else _text(observation)
        del self._instances[key]
        return as_number(awaited(instance.score())) if hasattr(instance, "score") else None

    def _call(self, instance: Any, row: dict[str, Any], name: str, arguments: Any, limit: float | None) -> str:
        """Return a tool's result. What goes wrong is told to the model, whose arguments are the usual cause."""
        if not name:
            return 'Error: a tool call must be JSON with "name" and "arguments".'
        if name not in self._tools:
            return f"Error: there is no tool {name!r}. Choose from: {', '.join(self._tools)}."
        try:
            with _limited(limit) if limit else nullcontext():
                return self._tools[name](arguments, instance, row)
        except OutOfTime:
            return "Error: the tool ran out of time."
        except (Exception, SystemExit) as error:
            return _text(f"Error: {type(error).__name__}: {error}")


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    """Limit a tool in the sandbox, and end what it has started if it runs out of time."""
    import psutil

    earlier = set(psutil.pids())
    try:
        with time_limit(seconds):
            yield
    except OutOfTime:
        # The parent is the sandbox's first process, which adopts every orphan in it.
        for process in psutil.Process(os.getppid()).children(recursive=True):
            if process.pid not in earlier:
                with suppress(psutil.Error):
                    process.kill()
        raise


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text[:MAX_RESULT_CHARACTERS].encode(errors="replace").decode()
