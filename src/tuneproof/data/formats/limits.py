"""Sets the readers' limits. Each is far above real use, and turns a hang or a lack of memory into a message."""

from pathlib import Path
from typing import Any

from tuneproof.errors import InputError

FILE_BYTES = 32 * 2**30
ROW_SIZE = 64 * 2**20
"""In characters for a row of text, and in bytes for a row of Parquet."""
DEPTH = 100
WORKBOOK_BYTES = 2 * 2**30
"""For the workbook once it is unpacked."""
IMAGE_BYTES = 256 * 2**20
IMAGE_PIXELS = 64_000_000


def check_file(path: Path) -> None:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path}: it is not an ordinary file. Name a data file.")
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    if size > FILE_BYTES:
        raise InputError(f"{path}: it is larger than {FILE_BYTES // 2**30} GiB. Use a sample of it.")


def unpacks_too_large(path: Path) -> InputError:
    return InputError(f"{path}: it unpacks to more than {FILE_BYTES // 2**30} GiB. Use a sample of it.")


def row_too_large(where: str) -> InputError:
    return InputError(f"{where}: this row is larger than {ROW_SIZE // 2**20} MiB. Shorten it, or close its quotes.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: it is nested more than {DEPTH} levels deep. Flatten it.")


def is_too_deep(value: Any) -> bool:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(DEPTH):
        contents = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [item for items in contents for item in items if isinstance(item, dict | list)]
        if not containers:
            return False
    return True
