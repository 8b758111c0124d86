"""The note that a worker leaves if it fails, which the workflow's end and `tuneproof status` read."""

import tempfile
from pathlib import Path

from tuneproof.errors import Exit, InputError, is_out_of_room
from tuneproof.storage import Frozen

LOG = "log.txt"
SPARE_BYTES = 2**20


class Failure(Frozen):
    """A stage that cannot finish leaves this note. Unlike a rejection it is no result, so the next run retries."""

    exit: Exit
    message: str


KEPT = "Finished stages and checkpoints are kept: run the same command again."
DISK_IS_FULL = "is full. Make room; `tuneproof clean` may help."


def full_disk(folder: Path) -> Failure:
    return Failure(exit=Exit.CRASH, message=f"the disk that holds {folder} {DISK_IS_FULL} {KEPT}")


def failure_of(error: InputError | OSError, folder: Path) -> Failure:
    """Word an error that was met while writing to `folder`, outside a worker."""
    if isinstance(error, InputError):
        return Failure(exit=Exit.BAD_INPUT, message=str(error))
    if is_out_of_room(error):
        return full_disk(folder)
    return Failure(exit=Exit.CRASH, message=f"{error}. Mend that and run the same command again.")


def full_disks(*folders: Path) -> list[Failure]:
    """Try to write to each folder, because a process on a full disk may have had no room to say why it failed."""
    for folder in folders:
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(SPARE_BYTES))
        except OSError as error:
            if is_out_of_room(error):
                return [full_disk(folder.resolve())]
    return []
