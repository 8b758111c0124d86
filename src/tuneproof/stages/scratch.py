"""The scratch folder, through which one start of the workflow and its jobs talk. It is removed when the start ends.

Snakemake deletes a job's outputs before it runs and after it fails, so it is given only files in here. Stage folders
are written by workers alone, under a lock, and two starts can share them safely.
"""

import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SCRATCH_VARIABLE = "TUNEPROOF_SCRATCH"
"""Names the folder, for Snakemake under `tuneproof run` and for the jobs on a cluster."""
REQUEST_VARIABLE = "TUNEPROOF_REQUEST"
"""Holds the arguments of `tuneproof run`, as JSON with the keys of `--config`."""


class Scratch(NamedTuple):
    folder: Path

    @classmethod
    def new(cls) -> "Scratch":
        return cls(Path(".snakemake", "tuneproof", f"{time.strftime('%Y-%m-%dT%H%M%S')}-{uuid.uuid4().hex[:8]}"))

    def job_file(self, name: str) -> Path:
        return self.folder / f"{Path(name).name}.json"

    def done_file(self, job_id: str) -> str:
        """Return a job's only output, which is empty."""
        return f"{self.folder}/done/{job_id}"

    def failure_file(self, name: str) -> Path:
        """Return where the stage with this folder's name, or "prepare", says why it failed."""
        return self.folder / f"{name}.failure.json"

    def stop(self) -> None:
        """Let no further stage begin. A signal alone would miss the process that is just being started."""
        with suppress(OSError):  # Without a folder there are no jobs yet.
            (self.folder / "stopped").touch()

    def is_stopped(self) -> bool:
        return (self.folder / "stopped").is_file()
