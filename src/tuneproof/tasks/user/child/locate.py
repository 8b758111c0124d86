"""Says where this Python would find some modules, without running any. Planning starts it as a script.

It reads a JSON list of dotted names. For each that exists, it prints the first module along the name that has a file,
with that file. The modules before it are namespace packages, which have no code.
"""

import json
import sys
from importlib.util import find_spec


def locate(name: str) -> tuple[str, str] | None:
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        try:
            spec = find_spec(".".join(parts[:depth]))
        except (ImportError, ValueError):
            return None
        if spec is None:
            return None
        if spec.origin or not spec.submodule_search_locations:
            return (spec.name, spec.origin) if spec.origin and spec.has_location else None
    return None


if __name__ == "__main__":
    found = {name: place for name in json.load(sys.stdin) if (place := locate(name))}
    print("\n" + json.dumps({"path": sys.path, "found": found}))
