"""`python -m tuneproof.workers JOB_FILE` runs the stages of one job."""

import gc
import sys
from pathlib import Path

from tuneproof.errors import Exit, Interrupted, is_out_of_room
from tuneproof.workers.jobs import run_job

if __name__ == "__main__":
    # The libraries' imports make millions of objects that last. Looking for cycles among them costs seconds.
    gc.set_threshold(100_000, 20, 100)
    code: int = Exit.CRASH
    try:
        code = run_job(Path(sys.argv[1]))
    except (Interrupted, OSError) as error:  # It came between two stages. The workflow's end reports it.
        if isinstance(error, OSError) and not is_out_of_room(error):
            raise
    finally:
        gc.freeze()  # So does the last collection, at exit.
    sys.exit(code)
