"""`python -m tuneproof.workers JOB...` runs stages, in order, in this process."""

import gc
import sys
from pathlib import Path

from tuneproof.workers.process import main

if __name__ == "__main__":
    # The libraries' imports make millions of objects that last. Looking for cycles among them costs seconds.
    gc.set_threshold(100_000, 20, 100)
    code = main([Path(argument) for argument in sys.argv[1:]])
    gc.freeze()  # So does the last collection, at exit.
    sys.exit(code)
