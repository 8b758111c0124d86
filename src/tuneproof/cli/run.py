"""`tuneproof run` starts Snakemake on the one Snakefile, and passes signals on to its workers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil
import yaml

from tuneproof.errors import Exit
from tuneproof.shipped import SNAKEFILE, shipped
from tuneproof.stages.scratch import REQUEST_VARIABLE, SCRATCH_VARIABLE, Scratch

SIGNALLED = 128


def run_workflow(file: Path, results: Path, only: list[str], flags: list[str]) -> int:
    scratch = Scratch.new()
    request = {"pipeline": str(file), "results": str(results)} | ({"only": only} if only else {})
    variables = os.environ | {SCRATCH_VARIABLE: str(scratch.folder.resolve()), REQUEST_VARIABLE: json.dumps(request)}
    command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(SNAKEFILE), *_default_flags(), *flags]
    scratch.folder.mkdir(parents=True)
    code, received = _run_snakemake(command, variables, scratch)
    if code == Exit.CRASH and scratch.folder.exists():  # Snakemake itself failed, and may have had no room to say why.
        from tuneproof.stages.failure import full_disks

        for failure in full_disks(Path(), results):
            print(f"error: {failure.message}", file=sys.stderr)
    shutil.rmtree(scratch.folder, ignore_errors=True)
    return SIGNALLED + received if received else code if code in list(Exit) else Exit.CRASH


def _default_flags() -> list[str]:
    """Return the default profile as flags, because Snakemake announces a profile before anything else is said."""
    profile = yaml.safe_load((shipped("profiles/default") / "profile.yaml").read_text())
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in profile.items()]
    return [*flags, "--workflow-profile", "none", "--cores", "all"]


def _run_snakemake(command: list[str], variables: dict[str, str], scratch: Scratch) -> tuple[int, int]:
    """Return Snakemake's exit code, and the first signal that arrived meanwhile, or 0."""
    received: list[int] = []
    family: set[psutil.Process] = set()
    snakemake: subprocess.Popen | None = None

    def signal_family(number: int) -> None:
        if snakemake and snakemake.returncode is None:
            with suppress(psutil.Error):
                process = psutil.Process(snakemake.pid)
                family.update([process, *process.children(recursive=True)])
        for member in filter(_is_a_job if number == signal.SIGTERM else None, family):
            with suppress(psutil.Error):
                member.send_signal(number)

    def pass_on(number: int, frame: FrameType | None) -> None:
        is_first = not received
        received.append(number)
        scratch.stop()
        # On SIGTERM Snakemake starts no further job, and a worker saves its step.
        signal_family(signal.SIGTERM if is_first else signal.SIGKILL)
        if is_first:
            os.write(2, b"\nStopping: running steps are finished and saved first. Interrupt again to stop at once.\n")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    snakemake = subprocess.Popen(command, env=variables)
    if received:  # It came while Snakemake was being started.
        signal_family(signal.SIGTERM)
    code = snakemake.wait()
    while any(map(_is_a_job, list(family))):
        time.sleep(0.1)
    signal_family(signal.SIGKILL)
    return code, received[0] if received else 0


def _is_a_job(process: psutil.Process) -> bool:
    """Tell whether it is alive and in our session. Users' code has its own, and must score the step that is saved."""
    try:
        is_alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return is_alive and os.getsid(process.pid) == os.getsid(0)
    except (psutil.Error, OSError):
        return False
