"""`tuneproof run` plans, starts Snakemake, passes signals on to the workers, and reports."""

import importlib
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
from tuneproof.shipped import PACKAGE, shipped
from tuneproof.stages.failure import FAILURE
from tuneproof.stages.stopping import mark_stopped
from tuneproof.workflow.launch import (
    AGAIN,
    PREPARED,
    REQUEST_VARIABLE,
    SCRATCH_VARIABLE,
    Launch,
    new_scratch,
    plan_to_run,
)

SIGNALLED = 128


def run_workflow(file: Path, results: Path, only: list[str], flags: list[str]) -> int:
    scratch = new_scratch()
    # A profile may name another device, so then only the workflow can plan.
    if not (any(flag.startswith("--profile") for flag in flags) or "SNAKEMAKE_PROFILE" in os.environ):
        Launch(plan_to_run(file, results), scratch).save()
    request = {"pipeline": str(file), "results": str(results)} | ({"only": only} if only else {})
    variables = os.environ | {SCRATCH_VARIABLE: str(scratch.resolve()), REQUEST_VARIABLE: json.dumps(request)}
    command = [sys.executable, "-P", "-m", "snakemake", "stages", "--snakefile", str(PACKAGE / "workflow/Snakefile")]
    # Snakemake's own output is progress; standard output is kept for the table.
    code, received = _run_snakemake([*command, *_default_flags(), *flags], variables, scratch)
    from tuneproof.workflow.finish import finish, report_full_disk

    is_outdated = (scratch / PREPARED).exists() and Launch.saved(scratch).plan.is_outdated()
    if (is_outdated or (scratch / AGAIN).exists()) and not received:
        shutil.rmtree(scratch)
        return run_workflow(file, results, only, flags)
    if (scratch / PREPARED).exists() or (scratch / FAILURE).exists():
        code = finish(scratch, is_whole=code == Exit.FINE)
    else:  # It was a dry run, or the workflow refused its input.
        if code != Exit.FINE:
            report_full_disk(Path(), results)
        shutil.rmtree(scratch, ignore_errors=True)
        code = code if code in (Exit.FINE, Exit.BAD_INPUT) else Exit.CRASH
    return SIGNALLED + received if received else code


def _default_flags() -> list[str]:
    """Return the default profile as flags, because Snakemake announces a profile before anything else is said."""
    profile = yaml.safe_load((shipped("profiles/default") / "profile.yaml").read_text())
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in profile.items()]
    return [*flags, "--workflow-profile", "none", "--cores", "all"]


def _run_snakemake(command: list[str], variables: dict[str, str], scratch: Path) -> tuple[int, int]:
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
        mark_stopped(scratch)
        # On SIGTERM Snakemake starts no further job, and a worker saves its step.
        signal_family(signal.SIGTERM if is_first else signal.SIGKILL)
        if is_first:
            os.write(2, b"\nStopping: running steps are finished and saved first. Interrupt again to stop at once.\n")

    usual = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    snakemake = subprocess.Popen(command, env=variables, stdout=2)
    if received:  # It came while Snakemake was being started.
        signal_family(signal.SIGTERM)
    # This import takes a second, and Snakemake's start leaves a core idle.
    importlib.import_module("tuneproof.workflow.finish")
    code = snakemake.wait()
    while any(map(_is_a_job, list(family))):
        time.sleep(0.1)
    signal_family(signal.SIGKILL)
    if not received:  # If the workflow is planned again, that can be interrupted.
        for number, handler in usual.items():
            signal.signal(number, handler)
    return code, received[0] if received else 0


def _is_a_job(process: psutil.Process) -> bool:
    """Tell whether it is alive and in our session. Users' code has its own, and must score the step that is saved."""
    try:
        is_alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return is_alive and os.getsid(process.pid) == os.getsid(0)
    except (psutil.Error, OSError):
        return False
