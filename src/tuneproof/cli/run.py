"""`tuneproof run`: plans, starts Snakemake, passes signals on to the workers, and reports."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from tuneproof.errors import Exit
from tuneproof.shipped import PACKAGE, shipped
from tuneproof.stages.job import FAILURE
from tuneproof.workflow.finish import finish
from tuneproof.workflow.launch import AGAIN, REQUEST_VARIABLE, SCRATCH_VARIABLE, Launch, checked_plan, new_scratch

SIGNALLED = 128


def run_workflow(file: Path, results: Path, flags: list[str]) -> int:
    scratch = new_scratch()
    # A profile may name another device, so then only the workflow can plan.
    if not (any(flag.startswith("--profile") for flag in flags) or "SNAKEMAKE_PROFILE" in os.environ):
        Launch(checked_plan(file, results)[0], scratch).save()
    told = {SCRATCH_VARIABLE: str(scratch.resolve()), REQUEST_VARIABLE: json.dumps([str(file), str(results)])}
    workflow = ["--snakefile", PACKAGE / "workflow" / "Snakefile", "--workflow-profile", shipped("profiles/default")]
    command = [sys.executable, "-P", "-m", "snakemake", "stages", *map(str, workflow), "--cores", "all", *flags]
    # Snakemake's own output is progress; standard output is kept for the table.
    snakemake = subprocess.Popen(command, env=os.environ | told, stdout=2)
    code, received = _wait(snakemake)
    if (scratch / AGAIN).exists() and not received:
        shutil.rmtree(scratch)
        return run_workflow(file, results, flags)
    if not any((scratch / name).exists() for name in ("prepared", FAILURE)):
        shutil.rmtree(scratch, ignore_errors=True)  # A dry run, or a flag that Snakemake refused.
        return SIGNALLED + received if received else code if code in (Exit.FINE, Exit.BAD_INPUT) else Exit.CRASH
    outcome = finish(scratch, is_whole=code == Exit.FINE)
    return SIGNALLED + received if received else outcome


def _wait(snakemake: subprocess.Popen) -> tuple[int, int]:
    """Snakemake's exit code, and the first signal that arrived meanwhile, or 0."""
    received: list[int] = []
    family: set[psutil.Process] = set()

    def pass_on(number: int, frame: FrameType | None) -> None:
        with suppress(psutil.Error):
            process = psutil.Process(snakemake.pid)
            family.update([process, *process.children(recursive=True)])
        if not received:
            os.write(2, b"\nStopping: running steps are finished and saved first. Interrupt again to stop at once.\n")
        # On SIGTERM Snakemake starts no further job, and a worker saves its step.
        for member in family:
            with suppress(psutil.Error):
                member.send_signal(signal.SIGKILL if received else signal.SIGTERM)
        received.append(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    code = snakemake.wait()
    psutil.wait_procs(list(family))
    return code, received[0] if received else 0
