"""Adapts an OpenEnv `Environment` class, of which each episode gets an instance, with no server between."""

import inspect
import random
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any, get_args, get_type_hints

from tuneproof.tasks.user.child.adapters.actions import ActionReader, BadAction, observation_text
from tuneproof.tasks.user.child.adapters.adapter import Adapter, Attempt, Row, Unfit
from tuneproof.tasks.user.child.calls import UserCallable, awaited
from tuneproof.tasks.user.child.environments import MAX_RESULT_CHARACTERS

NOTHING_SAID = "(nothing)"


class OpenEnvAdapter(Adapter):
    def __init__(self, module: str, class_name: str, options: dict[str, Any]) -> None:
        from openenv.core.env_server import Environment, MCPEnvironment

        self._class: Any = getattr(import_module(module), class_name, None)
        if not (inspect.isclass(self._class) and issubclass(self._class, Environment)):
            is_client = any(base.__name__ == "EnvClient" for base in getattr(self._class, "__mro__", ()))
            what = "is a client, which needs a server" if is_client else "is no Environment class of that module"
            raise Unfit(f"{class_name} {what}. Name the class that the package's server/app.py gives to `create_app`.")
        try:
            inspect.signature(self._class).bind(**options)
        except TypeError as error:
            raise Unfit(f"{class_name} cannot be made ({error}). Give arguments in `environment_options`.") from None
        self._options = options
        self._reader = None if issubclass(self._class, MCPEnvironment) else ActionReader(_action_class(self._class))
        if not self._reader:
            self.tools = self._listed_tools()

    def rows(self, split: str, episodes: int) -> Iterator[Row]:
        rows = [self.opened({"messages": [], "answer": None, "fields": {}}, seed) for seed in range(episodes)]
        # A game with a hidden secret opens alike every time, and splits tell examples apart by their prompts.
        if len({row["fields"]["observation"] for row in rows}) == 1:
            for seed, row in enumerate(rows):
                row["messages"][-1]["content"] += f"\n\nEpisode {seed}"
        yield from rows

    def opened(self, row: Row, seed: int) -> Row:
        arguments = self._reset_arguments({"seed": seed} | row["fields"])
        instance, observation = self._reset(arguments)
        instance.close()
        messages = row["messages"] or [{"role": "user", "content": ""}]
        asked = next(turn for turn in messages if turn["role"] == "user")
        instruction = self._reader.instruction if self._reader else ""
        parts = [asked["content"], observation * (observation != asked["content"]), instruction]
        asked["content"] = "\n\n".join(filter(None, parts)) or "Begin."
        return row | {"messages": messages, "fields": row["fields"] | {"reset": arguments, "observation": observation}}

    def start(self, fields: dict[str, Any]) -> Attempt:
        instance, observation = self._reset(fields["reset"])
        if observation != fields["observation"]:
            raise Unfit(
                "one seed gave two different first observations, so a prompt would not belong to its episode. Draw "
                "all that is random in `reset` from its `seed`, from `random` or from `numpy.random`."
            )
        return OpenEnvAttempt(instance, self._reader)

    def _reset_arguments(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return what `reset` takes of a row, in the types that it names, since a CSV file has only text."""
        from pydantic import TypeAdapter

        reset = _own_method(self._class, "reset")
        parameters, hints = inspect.signature(reset).parameters, {"seed": int} | get_type_hints(reset)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        taken = {name: value for name, value in row.items() if takes_any or name in parameters or name == "seed"}
        for name in taken.keys() & hints.keys():
            if isinstance(taken[name], str) and str not in (hints[name], *get_args(hints[name])):
                converter = TypeAdapter(hints[name])
                taken[name] = converter.dump_python(converter.validate_python(taken[name]), mode="json")
        return taken

    def _reset(self, arguments: dict[str, Any]) -> tuple[Any, str]:
        random.seed(arguments["seed"])  # Many environments take no seed, or ignore it.
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(random.Random(arguments["seed"]).getrandbits(32))
        instance = self._class(**self._options)
        reset = UserCallable(_own_method(self._class, "reset").__get__(instance))
        if missing := [name for name in reset.required if name not in arguments]:
            raise Unfit(f"its `reset` needs {missing[0]!r}. Give the task a `train` file with such a column.")
        return instance, observation_text(reset.call(arguments, {"episode_id": str(arguments["seed"])}))

    def _listed_tools(self) -> list[dict[str, Any]]:
        from openenv.core.env_server import ListToolsAction

        instance = self._class(**self._options)
        tools = awaited(_own_method(self._class, "step")(instance, ListToolsAction())).tools
        instance.close()
        if not tools:
            raise Unfit("it lists no tools, so the model could not act. Use an environment with tools or an action.")
        described = [{"name": t.name, "description": t.description, "parameters": t.input_schema} for t in tools]
        return [{"type": "function", "function": function} for function in described]


class OpenEnvAttempt(Attempt):
    """Without a `reader`, the environment's actions are its MCP tools, and a turn that calls none ends the episode."""

    def __init__(self, instance: Any, reader: ActionReader | None) -> None:
        self._instance, self._reader = instance, reader
        self._rewards: list[float] = []
        self._is_done = False

    def step(self, reply: str) -> str | None:
        if not self._reader:
            return None
        try:
            action = self._reader.read(reply)
        except BadAction as error:
            return str(error)
        observation = self._act(action)
        return None if self._is_done else observation_text(observation)[:MAX_RESULT_CHARACTERS] or NOTHING_SAID

    def call(self, name: str, arguments: dict[str, Any]) -> str | None:
        from openenv.core.env_server import CallToolAction, ToolErrorType

        if self._is_done:  # An earlier call of the same turn ended it.
            return None
        if not name:
            return 'Error: a tool call must be JSON with "name" and "arguments".'
        observation = self._act(CallToolAction(tool_name=name, arguments=arguments))
        error = getattr(observation, "error", None)
        if getattr(error, "error_type", None) in (ToolErrorType.TIMEOUT, ToolErrorType.TRANSPORT_ERROR):
            raise RuntimeError(error and error.message)
        if self._is_done:
            return None
        if error:
            return f"Error: {getattr(error, 'message', error)}"[:MAX_RESULT_CHARACTERS]
        if (parts := getattr(getattr(observation, "result", None), "content", None)) is None:
            return observation_text(observation)[:MAX_RESULT_CHARACTERS]
        return "\n".join(part.text for part in parts if part.type == "text")[:MAX_RESULT_CHARACTERS]

    def finish(self, reply: str, is_truncated: bool) -> float | None:
        self._instance.close()
        return sum(self._rewards) if self._rewards else None

    def _act(self, action: Any) -> Any:
        observation = awaited(_own_method(type(self._instance), "step")(self._instance, action))
        self._rewards.append(float(observation.reward or 0))
        self._is_done = observation.done
        return observation


def _own_method(environment: Any, name: str) -> Any:
    """Return the method or its async twin, whichever the nearest class defines. Like the server, prefer the twin."""
    twins = (f"{name}_async", name)
    return next(vars(base)[twin] for base in environment.__mro__ for twin in twins if twin in vars(base))


def _action_class(environment: Any) -> Any:
    """Return the action that `step` names, else that of `Environment[...]`, else the only one in the class's module."""
    from openenv.core.env_server import Action

    step = _own_method(environment, "step")
    annotation = list(inspect.signature(step).parameters.values())[1].annotation
    names = vars(sys.modules[step.__module__])
    annotation = names.get(annotation) if isinstance(annotation, str) else annotation
    bases = [base for parent in environment.__mro__ for base in vars(parent).get("__orig_bases__", ())]
    for candidates in ([annotation], [argument for base in bases for argument in get_args(base)], names.values()):
        found = {part for part in candidates if inspect.isclass(part) and issubclass(part, Action)} - {Action}
        if len(found) == 1:
            return found.pop()
    raise Unfit("its `step` does not say which action it takes. Annotate that parameter with one Action class.")
