"""`python -m tuneproof.workers JOB... [--then BACKLOG]` runs stages in order, and then perhaps further short jobs."""

import argparse
import gc
import sys
from pathlib import Path

from tuneproof.errors import Exit, Interrupted, is_out_of_room
from tuneproof.workers.further_jobs import run_and_go_on
from tuneproof.workers.process import run_stages, set_up

if __name__ == "__main__":
    # The libraries' imports make millions of objects that last. Looking for cycles among them costs seconds.
    gc.set_threshold(100_000, 20, 100)
    parser = argparse.ArgumentParser(prog="python -m tuneproof.workers")
    parser.add_argument("jobs", nargs="*", type=Path)
    parser.add_argument("--then", type=Path, metavar="BACKLOG")
    arguments = parser.parse_args()
    code: int = Exit.CRASH
    try:
        set_up()
        code = run_and_go_on(arguments.jobs, arguments.then) if arguments.then else run_stages(arguments.jobs)
    except (Interrupted, OSError) as error:  # It came between two stages. The workflow's end reports it.
        if isinstance(error, OSError) and not is_out_of_room(error):
            raise
    gc.freeze()  # So does the last collection, at exit.
    sys.exit(code)
