"""`python -m tuneproof.workers JOB_FILE` runs the stages of one job."""

import sys
from pathlib import Path

from tuneproof.errors import Exit, Interrupted, is_out_of_room
from tuneproof.workers.jobs import run_job
from tuneproof.workers.process import as_a_worker

if __name__ == "__main__":
    code: int = Exit.CRASH
    try:
        with as_a_worker():
            code = run_job(Path(sys.argv[1]))
    except (Interrupted, OSError) as error:  # It came between two stages. The workflow's end reports it.
        if isinstance(error, OSError) and not is_out_of_room(error):
            raise
    sys.exit(code)
