"""The process in which a user's scoring function runs. Started as a script; needs the standard library alone."""

import importlib.util
import inspect
import math
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ARGUMENTS = ("completion", "answer", "prompt", "row")


def load(file: Path, name: str) -> Callable[[dict[str, Any]], Any]:
    sys.path.insert(0, str(file.parent))
    spec = importlib.util.spec_from_file_location("tuneproof_user_code", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not `exec_module`, which would trust stale bytecode after an edit of the same size within a second.
    exec(compile(file.read_bytes(), str(file), "exec"), module.__dict__)
    if not callable(function := getattr(module, name, None)):
        raise AttributeError(f"the file has no function {name!r}")
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.name not in ARGUMENTS and parameter.default is parameter.empty and not is_variadic:
            raise TypeError(f"it takes {parameter.name!r}, but its parameters must be among {', '.join(ARGUMENTS)}")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    wanted = [key for key in ARGUMENTS if takes_all or key in {parameter.name for parameter in parameters}]
    return lambda arguments: function(**{key: arguments[key] for key in wanted})


def as_number(value: Any) -> float:
    return float(value) if hasattr(value, "__float__") else math.nan


def describe(error: Exception, file: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(file: Path, name: str, connection: Connection) -> None:
    # On a signal the worker finishes its step, and still needs the rewards for that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=exit_with, args=[os.getppid()], daemon=True).start()
    try:
        function = load(file, name)
    except Exception as error:
        connection.send(("missing package" if isinstance(error, ImportError) else "error", describe(error, file)))
        return
    connection.send(("result", None))
    while True:
        try:
            seed, arguments = connection.recv()
        except EOFError:
            return
        random.seed(seed)
        try:
            connection.send(("result", as_number(function(arguments))))
        except Exception as error:
            connection.send(("error", describe(error, file)))


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3])))
