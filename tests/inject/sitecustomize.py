"""Makes something happen to a real process at an exact moment, without touching tuneproof's code.

INJECT holds {"on": a pattern, "nth": n, "do": an action}. The action is taken when a process opens a file that
matches the pattern for writing, for the nth time. Or it holds {"in": a module, "run": Python}, which is run in that
module as soon as any process has imported it.
"""

import json
import os
import re
import signal
import sys
import time
from importlib.machinery import PathFinder

ORDER = json.loads(os.environ["INJECT"])
seen = 0


def act(action):
    if action == "kill everything":
        os.killpg(0, signal.SIGKILL)
    elif action == "kill the worker":  # What the kernel does when memory runs out.
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "ask for too much memory":
        sys.modules["torch"].empty(2**58, dtype=sys.modules["torch"].uint8)
    elif action == "press ctrl-c":
        os.killpg(0, signal.SIGINT)
        time.sleep(1)
    elif action == "terminate the command":
        os.kill(os.getpgrp(), signal.SIGTERM)
        time.sleep(3)
    elif action == "fill the disk":
        disk = os.statvfs("results")
        assert disk.f_blocks * disk.f_frsize < 2**27, "only for the small file system that the test mounts"
        with open("results/filler", "wb") as filler:  # noqa: PTH123
            filler.write(bytes(disk.f_bavail * disk.f_frsize - 8192))


def watch(event, arguments):
    global seen
    if event == "open" and arguments[2] & os.O_WRONLY and re.search(ORDER["on"], str(arguments[0])):
        seen += 1
        nth = ORDER.get("nth", 1)
        if seen == nth or (seen > nth and ORDER["do"] == "ask for too much memory"):  # Once would be survived.
            act(ORDER["do"])


class Amending:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != ORDER["in"]:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: load(module) or exec(ORDER["run"], vars(module))
        return spec


if "in" in ORDER:
    sys.meta_path.insert(0, Amending)
else:
    sys.addaudithook(watch)
