"""The Python that runs users' code: the one that tuneproof was started with, which has their packages."""

import json
import os
import sys
from typing import NamedTuple

VARIABLE = "TUNEPROOF_USER_PYTHON"


class Interpreter(NamedTuple):
    executable: str
    prefix: str
    base_prefix: str


def own() -> Interpreter:
    if VARIABLE in os.environ:
        return Interpreter(*json.loads(os.environ[VARIABLE]))
    return Interpreter(sys.executable, sys.prefix, sys.base_prefix)


def handed_on() -> dict[str, str]:
    """For a worker that runs in another environment."""
    return {VARIABLE: json.dumps(own())}
