"""Finds this machine's GPUs without importing torch, and gives each worker cards of its own."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from tuneproof.errors import InputError
from tuneproof.settings import Precision

FIRST_BF16_CAPABILITY = 8.0
NO_DEVICES, NO_DRIVER = 6, (9, 12)
"""Exit codes of nvidia-smi. With the last two, the kernel's module or the driver's library is missing."""
PCI_DEVICES, NVIDIA = Path("/sys/bus/pci/devices"), "0x10de"


def choose_device(device: str, precision: str) -> tuple[Literal["cpu", "cuda"], Precision]:
    """Resolve "auto". A named "cuda" is taken on trust."""
    must_ask = device == "auto" or (device, precision) == ("cuda", "auto")
    capabilities = _gpu_capabilities() if must_ask else []
    if device == "auto" and not capabilities and (failure := _failure_of_nvidia_smi()):
        raise InputError(
            f'device: "auto" cannot tell whether there is a GPU, because nvidia-smi {failure}. '
            'Mend that, or set `device` to "cuda" or "cpu".'
        )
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
    """Keep those of a query's answers whose cards CUDA_VISIBLE_DEVICES names."""
    return list(_by_name(answers).values()) if "CUDA_VISIBLE_DEVICES" in os.environ else answers


def _by_name(answers: list[str]) -> dict[str, str]:
    """Return a query's answer for each of `gpu_ids` that is an index or a card's UUID."""
    names = gpu_ids()
    uuids = _query("uuid") if any(name.startswith("GPU-") for name in names) else []
    indices = {name: index for name in names for index, uuid in enumerate(uuids) if uuid.startswith(name)}
    indices |= {name: int(name) for name in names if name.isdecimal()}
    return {name: answers[index] for name, index in indices.items() if index < len(answers)}


def _query(field: str) -> list[str]:
    """Return what nvidia-smi says of each of the machine's cards. It ignores CUDA_VISIBLE_DEVICES."""
    listing = _nvidia_smi(f"--query-gpu={field}", "--format=csv,noheader")
    return [line.strip() for line in listing.splitlines() if line.strip()]


def _nvidia_smi(*arguments: str) -> str:
    try:
        return _ask_nvidia_smi(*arguments)
    except (OSError, subprocess.SubprocessError):
        return ""


def _ask_nvidia_smi(*arguments: str) -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=30).stdout


def _failure_of_nvidia_smi() -> str | None:
    """Say why it gave no card's capability, unless that is because there is no card."""
    try:
        answer = _ask_nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader").strip()
    except FileNotFoundError:
        return None
    except subprocess.CalledProcessError as error:
        has_a_card = any(file.read_text().strip() == NVIDIA for file in PCI_DEVICES.glob("*/vendor"))
        if error.returncode == NO_DEVICES or (error.returncode in NO_DRIVER and not has_a_card):
            return None
        answer = f"{error.stdout}{error.stderr}".strip() or f"exit code {error.returncode}"
    except subprocess.TimeoutExpired:
        return "does not answer"
    except OSError as error:
        return f"cannot be started ({error.strerror})"
    return f"says {' '.join(answer.split())!r}" if answer else None


POLL_SECONDS = 0.5
FILLED = 0.25
"""A card is filled if more than this share of its memory is in use. A desktop takes less."""
LOOKS_BEFORE_SHARING = 10
"""A worker's lock is free a moment before its memory is."""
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
    _wait_for_cards(folder, ids, count, cache(say))
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # That of nvidia-smi. CUDA's own puts the fastest card first.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_held)


def _wait_for_cards(folder: Path, ids: list[str], count: int, say_once: Callable[[str], None]) -> None:
    """Take the emptiest. Take one that another program has filled only if no worker is going to leave a better one."""
    looks_in_vain = 0
    while True:
        shares = _shares_in_use(ids) if len(ids) > count else dict.fromkeys(ids, 0.0)
        emptiest = sorted(ids, key=shares.__getitem__)
        if _take(folder, [name for name in emptiest if shares[name] <= FILLED], count):
            return
        others = [name for name in ids if shares[name] > FILLED and not _is_leased(folder, name)]
        looks_in_vain = looks_in_vain + 1 if len(ids) - len(others) < count else 0
        if looks_in_vain > LOOKS_BEFORE_SHARING and _take(folder, emptiest, count):
            shared = [f"{shares[name]:.0%} of GPU {name}" for name in _held if shares[name] > FILLED]
            say_once(f"warning: other programs use {' and '.join(shared)}, and no emptier card is to be had")
            return
        say_once("waiting for a free GPU")
        time.sleep(POLL_SECONDS)


def _shares_in_use(ids: list[str]) -> dict[str, float]:
    """Return how full each card is. One that nvidia-smi cannot tell of, such as a MIG slice, counts as empty."""
    shares = dict.fromkeys(ids, 0.0)
    for name, answer in _by_name(_query("memory.used,memory.total")).items():
        if found := re.fullmatch(r"(\d+) MiB, (\d+) MiB", answer):
            shares[name] = int(found[1]) / int(found[2])
    return shares


def _take(folder: Path, ids: list[str], count: int) -> bool:
    """Lock `count` cards or none, because two workers could otherwise wait for each other's."""
    for name in ids:
        if len(_held) < count:
            with suppress(Timeout):
                _held[name] = _lock(folder, name).acquire().lock
    while 0 < len(_held) < count:
        _held.popitem()[1].release()
    return len(_held) == count


def _is_leased(folder: Path, name: str) -> bool:
    with suppress(Timeout), _lock(folder, name):
        return False
    return True


def _lock(folder: Path, name: str) -> BaseFileLock:
    return FileLock(folder / name.replace("/", "_"), timeout=0)
