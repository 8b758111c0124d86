"""`python -m tuneproof.workers.commands NAME ARGUMENTS` calls `main` in that module of this package."""

import signal
import sys
from importlib import import_module

from tuneproof.errors import Exit
from tuneproof.workers.process import as_a_worker

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Exit.CRASH))  # Leaving in this way stops its children too.
    with as_a_worker():
        sys.exit(import_module(f"{__package__}.{sys.argv[1]}").main(*sys.argv[2:]))
