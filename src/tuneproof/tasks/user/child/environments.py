"""Runs users' tools and environments: one instance of the environment for each episode."""

import inspect
import json
import random
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, get_type_hints

from tuneproof.tasks.time_limit import OutOfTime, time_limit
from tuneproof.tasks.user.child.calls import Wants, as_number, settled

FACTS = ("row", "answer", "prompt")
NO_TOOLS = ("step", "score")
MAX_RESULT_CHARACTERS = 100_000


class Tool:
    """A function whose parameter `row`, if it has one, is filled in for the model."""

    def __init__(self, function: Callable[..., Any], is_method: bool) -> None:
        from pydantic import ConfigDict, Field, create_model

        self._function, self._is_method = function, is_method
        hints, doc = get_type_hints(function, include_extras=True), inspect.getdoc(function) or ""
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        self._wants_row = any(one.name == "row" for one in parameters)
        notes = dict(re.findall(r"^\s+(\w+)(?: \([^)]*\))?: +(.+)$", doc, re.MULTILINE))
        # Under aliases, since a parameter may be called `json` or `schema`.
        fields: dict[str, Any] = {
            f"field_{index}": (
                hints.get(one.name, Any),
                Field(
                    ... if one.default is one.empty else one.default, alias=one.name, description=notes.get(one.name)
                ),
            )
            for index, one in enumerate(parameters)
            if one.name != "row" and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        }
        self._arguments = create_model("arguments", __config__=ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        del schema["additionalProperties"]
        summary = " ".join(re.split(r"^(?:Args|Returns|Raises):", doc, flags=re.MULTILINE)[0].split())
        self.schema = {
            "type": "function",
            "function": {"name": function.__name__, "description": summary, "parameters": schema},
        }

    def __call__(self, arguments: dict[str, Any], instance: Any, row: dict[str, Any]) -> str:
        from pydantic import ValidationError

        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            return "Error: " + "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
        keywords = {str(self._arguments.model_fields[name].alias): value for name, value in checked}
        keywords |= {"row": row} if self._wants_row else {}
        return _text(settled(self._function(*[instance] * self._is_method, **keywords)))


class Episodes:
    def __init__(self, *parts: Any) -> None:
        self._environment = next(filter(inspect.isclass, parts), None)
        tools = [Tool(part, is_method=False) for part in parts if part is not self._environment]
        if self._environment:
            Wants(self._environment).require_among(FACTS)
            for name, method in inspect.getmembers(self._environment, inspect.isfunction):
                is_static = isinstance(inspect.getattr_static(self._environment, name), staticmethod)
                tools += [] if name.startswith("_") or name in NO_TOOLS else [Tool(method, is_method=not is_static)]
        self._tools = {tool.schema["function"]["name"]: tool for tool in tools}  # type: ignore[index]
        if len(self._tools) < len(tools):
            raise ValueError("two tools have the same name")
        self._instances: dict[int, Any] = {}
        self.about = {"tools": [tool.schema for tool in tools], "has_score": hasattr(self._environment, "score")}

    def __call__(self, request: dict[str, Any]) -> Any:
        key, facts = request["episode"], request["facts"]
        if key not in self._instances:
            self._instances[key] = self._environment and Wants(self._environment).call(facts)
        instance = self._instances[key]
        random.seed(f"{request['seed']}/{request['turn']}")
        if request["action"] == "call":
            return self._call(instance, facts["row"], **request["details"])
        if request["action"] == "step":
            observation = settled(instance.step(request["details"]["reply"])) if hasattr(instance, "step") else None
            return None if observation is None else _text(observation)
        del self._instances[key]
        return as_number(settled(instance.score())) if hasattr(instance, "score") else None

    def _call(self, instance: Any, row: dict[str, Any], name: str, arguments: Any, limit: float | None) -> str:
        """What goes wrong in a tool is told to the model, whose arguments are the usual cause."""
        if not name:
            return 'Error: a tool call must be JSON with "name" and "arguments".'
        if name not in self._tools:
            return f"Error: there is no tool {name!r}. Choose from: {', '.join(self._tools)}."
        try:
            with time_limit(limit) if limit else nullcontext():
                return self._tools[name](arguments, instance, row)
        except OutOfTime:
            return "Error: the tool ran out of time."
        except (Exception, SystemExit) as error:
            return _text(f"Error: {type(error).__name__}: {error}")


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text[:MAX_RESULT_CHARACTERS].encode(errors="replace").decode()
