"""Finds this machine's GPUs without importing torch, and gives each worker cards of its own."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from tuneproof.errors import InputError
from tuneproof.settings import Precision

FIRST_BF16_CAPABILITY = 8.0


def choose_device(device: str, precision: str) -> tuple[Literal["cpu", "cuda"], Precision]:
    """Resolve "auto". A named "cuda" is taken on trust, because a login node has no GPU."""
    capabilities = [] if device == "cpu" else _gpu_capabilities()
    on_gpu = device == "cuda" or bool(capabilities)
    has_bf16 = on_gpu and all(capability >= FIRST_BF16_CAPABILITY for capability in capabilities)
    return "cuda" if on_gpu else "cpu", "bf16" if precision == "bf16" or (precision == "auto" and has_bf16) else "fp32"


def gpu_ids() -> list[str]:
    """Return the cards that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for part in visible.split(",") if (name := part.strip()) not in ("", "-1")]
    return [str(index) for index in range(max(1, len(_gpu_capabilities())))]


def visible_cards() -> int:
    """Count the cards. A machine without any, such as a login node, has 0."""
    return len(gpu_ids()) if _gpu_capabilities() else 0


def card_bytes() -> int | None:
    """Return the memory of the smallest card that this process may use, since a worker may get any of them.

    It is None without a card, and where nvidia-smi cannot tell, as for a MIG slice or for unified memory.
    """
    mebibytes = [memory.removesuffix(" MiB") for memory in _of_visible_cards(_query("memory.total"))]
    return min(map(int, mebibytes)) * 2**20 if mebibytes and all(map(str.isdecimal, mebibytes)) else None


def lowest_capability() -> float | None:
    """Return the compute capability of the oldest card that this process may use, or None without a card."""
    return min(_gpu_capabilities(), default=None)


def driver_version() -> int | None:
    """Return the major version of NVIDIA's driver, or None without a card."""
    found = re.match(r"(\d{3,})\.", " ".join(_query("driver_version")))
    return int(found[1]) if found else None


def offered_cuda() -> int:
    """Return the major version of the newest CUDA that the driver's libraries offer, or 0 if that is unknown."""
    found = re.search(r"CUDA Version: *(\d+)", _nvidia_smi())
    return int(found[1]) if found else 0


def _gpu_capabilities() -> list[float]:
    """Where the visible cards cannot be told from the others, as with MIG slices, all count."""
    lines = _query("compute_cap")
    try:
        return [float(word) for line in _of_visible_cards(lines) or lines for word in line.split()]
    except ValueError:
        return []


def _of_visible_cards(answers: list[str]) -> list[str]:
    """Keep those of a query's answers whose cards CUDA_VISIBLE_DEVICES names, by index or by UUID."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return answers
    uuids = _query("uuid") if "GPU-" in names else []
    chosen = [index for name in gpu_ids() for index, uuid in enumerate(uuids) if uuid.startswith(name)]
    chosen += [int(name) for name in gpu_ids() if name.isdecimal()]
    return [answer for index, answer in enumerate(answers) if index in chosen]


def _query(field: str) -> list[str]:
    """Return what nvidia-smi says of each of the machine's cards. It ignores CUDA_VISIBLE_DEVICES."""
    listing = _nvidia_smi(f"--query-gpu={field}", "--format=csv,noheader")
    return [line.strip() for line in listing.splitlines() if line.strip()]


def _nvidia_smi(*arguments: str) -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


POLL_SECONDS = 0.5
_held: dict[str, BaseFileLock] = {}
"""Held until the process ends, because CUDA cannot be given another card once it has started."""


def lease_gpus(count: int, say: Callable[[str], None]) -> None:
    """Wait for cards that no other worker has, and show torch just those. With more, trl would refuse to start."""
    if _held:
        return
    # Not in TMPDIR, which differs between shells and in images.
    # Slurm numbers each job's own cards from 0, so its jobs must not share their locks.
    folder = Path("/tmp", f"tuneproof-gpus-{os.getuid()}", os.environ.get("SLURM_JOB_ID", ""))
    ids = gpu_ids() if count else []
    if len(ids) < count:
        raise InputError(f"this stage needs {count} GPUs, and {len(ids)} are visible. Lower `gpus`, or set `device`.")
    if not _take(folder, ids, count):
        say("waiting for a free GPU")
        while not _take(folder, ids, count):
            time.sleep(POLL_SECONDS)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_held)


def _take(folder: Path, ids: list[str], count: int) -> bool:
    """Lock `count` cards or none, because two workers could otherwise wait for each other's."""
    for name in ids:
        if len(_held) < count:
            with suppress(Timeout):
                _held[name] = FileLock(folder / name.replace("/", "_")).acquire(timeout=0).lock
    while 0 < len(_held) < count:
        _held.popitem()[1].release()
    return len(_held) == count
