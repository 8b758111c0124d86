"""`python -m tuneproof.workers JOB...` runs stages, in order, in this process."""

import sys
from pathlib import Path

from tuneproof.workers.process import main

if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
