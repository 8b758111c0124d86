"""Runs as the child process that `UserProcess` starts. Its argument is the descriptor of a socket, for JSON.

The first request names a role and the user's functions, and gets that handler's `description`. Each later one goes
to the handler. A reply is [outcome, value], where the outcome is "result", "error", "missing package", "unfit" or
"executes".
"""

import importlib.util
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from contextlib import nullcontext
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from tuneproof.tasks.user.child.adapters.adapter import Unfit
from tuneproof.tasks.user.child.adapters.handler import PackageHandler
from tuneproof.tasks.user.child.environments import EnvironmentHandler
from tuneproof.tasks.user.child.execution import Executes, ExecutionGuard
from tuneproof.tasks.user.child.package import OwnPackageFinder, outermost_folder, package_folders
from tuneproof.tasks.user.child.rewards import RewardHandler
from tuneproof.tasks.user.child.target import TargetHandler

ROLES: dict[str, Any] = {"reward": RewardHandler, "environment": EnvironmentHandler, "target": TargetHandler}


@cache
def load(file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    sys.meta_path.append(OwnPackageFinder(outermost_folder(file)))
    name = f"tuneproof_user_code_{load.cache_info().currsize}"
    if folders := package_folders(file):
        # The package goes by a name of ours, because its own may be that of the file, or of an installed one.
        _run(folders[0] / "__init__.py", name)
        name = ".".join([name, *(folder.name for folder in folders[1:]), file.stem]).removesuffix(".__init__")
    return sys.modules.get(name) or _run(file, name)


def _run(file: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if file.name == "__init__.py":
        module.__path__, module.__package__ = [str(file.parent)], name
    if file.exists():  # A package need have no __init__.py.
        # Not `exec_module`, which would trust stale bytecode after an edit of the same size within a second.
        exec(compile(file.read_bytes(), str(file), "exec"), module.__dict__)
    return module


def find(file: str, name: str) -> Any:
    function = getattr(load(Path(file)), name, None)
    if not callable(function):
        raise AttributeError(f"the file has no function {name!r}")
    return function


def describe(error: Exception, files: list[str]) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    end_with_descendants()


def end_with_descendants() -> None:
    """End this process, whose parent is gone and cannot, with all that the user's code has started."""
    from tuneproof.tasks.user.descendants import kill_all  # Late, so that no start pays for importing psutil.

    kill_all(os.getpid())
    os._exit(1)


def serve(connection: Connection, roles: dict[str, Any]) -> None:
    def send(outcome: str, value: Any) -> None:
        connection.send_bytes(json.dumps([outcome, value]).encode())

    setup = json.loads(connection.recv_bytes())
    files = [file for file, _ in setup["names"]]
    guard = None if setup["may_execute"] else ExecutionGuard()
    try:
        if "packaged" in setup:
            handler = PackageHandler(setup["packaged"])
        else:
            handler = roles[setup["role"]](*(find(file, name) for file, name in setup["names"]))
    except Unfit as error:
        send("unfit", str(error))
        return
    except Exception as error:
        send("missing package" if isinstance(error, ImportError) else "error", describe(error, files))
        return
    send("result", handler.description)
    while True:
        request = json.loads(connection.recv_bytes())
        random.seed(request["seed"])
        try:
            with guard.watching(request) if guard else nullcontext():
                result = handler(request)
            send("result", result)
        except Executes as error:
            send("executes", str(error))
        except Unfit as error:
            send("unfit", str(error))
        except Exception as error:
            send("error", describe(error, files))


def main(roles: dict[str, Any]) -> None:
    # On a signal the worker finishes its step, and still needs the rewards for that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=exit_with, args=[os.getppid()], daemon=True).start()
    os.set_inheritable(int(sys.argv[1]), False)  # Or a program that the code starts would hide this process's end.
    try:
        serve(Connection(int(sys.argv[1])), roles)
    except (EOFError, ConnectionError):
        end_with_descendants()


if __name__ == "__main__":
    main(ROLES)
