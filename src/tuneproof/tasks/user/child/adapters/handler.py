"""Runs an environment of OpenEnv or verifiers, as `UserEnvironment` and planning in the parent ask."""

import os
import random
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import islice
from typing import Any

from tuneproof.tasks.user.child.adapters.adapter import Adapter, Attempt, Row, Unfit
from tuneproof.tasks.user.child.adapters.open_env import OpenEnvAdapter
from tuneproof.tasks.user.child.adapters.rubrics import RubricAdapter
from tuneproof.tasks.user.child.adapters.tasksets import TasksetAdapter, exports_a_taskset

NO_TELEMETRY = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
OLDER_VERIFIERS = 'it uses `load_environment`, which verifiers 0.4 dropped. Run `pip install "verifiers<0.4"`.'


class PackageHandler:
    """`settings` are the fields of `Packaged` in tasks/user/code.py."""

    def __init__(self, settings: dict[str, Any]) -> None:
        os.environ.update(NO_TELEMETRY)
        sys.path[:0] = [settings["folder"]]
        if settings["root"] not in sys.path:  # The sandbox has no PYTHONPATH.
            sys.path.append(settings["root"])
        with suppress(FileNotFoundError):  # The sandbox may have none of the pipeline's files.
            os.chdir(settings["folder"])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        random.seed(0)
        self._adapter = _load(settings)
        for number, handler in handlers.items():  # Those of verifiers 0.3 would end this process in mid-step.
            signal.signal(number, handler)
        self._reward_range = settings["reward_range"]
        self._attempts: dict[int, Attempt] = {}
        self._listings: dict[str, Iterator[Row]] = {}
        self._network = NetworkGuard()
        self.description = {"tools": list(self._adapter.tools), "has_score": True}

    def __call__(self, request: dict[str, Any]) -> Any:
        match request["action"]:
            case "splits":
                return self._adapter.splits()
            case "rows":
                if (split := request["split"]) not in self._listings:
                    self._listings[split] = self._adapter.rows(split, request["episodes"])
                return list(islice(self._listings[split], request["count"]))
            case "open":
                return [self._adapter.opened(row, seed) for seed, row in request["rows"]]
        return self._play(request)

    def _play(self, request: dict[str, Any]) -> Any:
        """Carry out the request's action for one episode: "call" a tool, "step", or "finish" and give the score."""
        key, details, fields = request["episode"], request["details"], request["example"]["row"]["fields"]
        if key not in self._attempts:
            self._attempts[key] = self._adapter.start(fields)
        random.seed(f"{request['seed']}/{request['turn']}")
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(random.getrandbits(32))
        with self._network.closed():
            if request["action"] == "call":
                return self._attempts[key].call(details["name"], details["arguments"])
            if request["action"] == "step":
                return self._attempts[key].step(details["reply"])
            reward = self._attempts.pop(key).finish(details["reply"], details["is_truncated"])
        if reward is None:  # Else, where mistakes cost something, never to act would beat them.
            return 0.0
        low, high = self._reward_range or self._adapter.reward_range(fields)
        return round((reward - low) / (high - low), 12)  # A sum of weights can pass 1 by a rounding error.


def _load(settings: dict[str, Any]) -> Adapter:
    module, options = settings["module"], settings["options"]
    if settings["library"] == "openenv":
        return OpenEnvAdapter(module, settings["class_name"], options)
    has_rubrics = find_spec("verifiers.legacy") is not None
    try:
        __import__(module)
    except (AttributeError, ImportError) as error:
        if not has_rubrics and "'verifiers" in str(error) and "verifiers.v1" not in str(error):
            raise Unfit(OLDER_VERIFIERS) from None
        raise
    if exports_a_taskset(sys.modules[module]):
        return TasksetAdapter(module, options, settings["splits_reasoning"])
    if not hasattr(sys.modules[module], "load_environment"):
        raise Unfit("it has neither a Taskset in `__all__` nor `load_environment`. Name a verifiers environment.")
    if not has_rubrics:
        raise Unfit(OLDER_VERIFIERS)
    return RubricAdapter(sys.modules[module].load_environment(**options))


class NetworkGuard:
    """Keeps a step or a reward from reaching a server, whose answers no fingerprint covers.

    It finds such environments, even those that would score the failure 0. It is no defence against hostile code.
    """

    def __init__(self) -> None:
        self._is_closed = False
        self._wanted: str | None = None
        sys.addaudithook(self._audit)

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._is_closed = True
        try:
            yield
        finally:
            self._is_closed = False
            if self._wanted:
                raise Unfit(
                    f"it calls a server ({self._wanted}) to answer or score a reply. Use an environment that runs in "
                    "one process, or call the server from a reward function of your own."
                )

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_closed:
            return
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
            host = arguments[1][0]
        else:
            return
        self._wanted = host.decode() if isinstance(host, bytes) else str(host)
        raise PermissionError("tuneproof lets no step or reward use the network")
