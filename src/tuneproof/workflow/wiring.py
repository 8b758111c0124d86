"""Joins a launch to the Snakemake that runs it: what its flags and profile ask for, and what it must be told."""

import logging
import os
import shutil
import sys
from typing import Any

from snakemake.settings.types import DeploymentMethod

from tuneproof.workflow.finish import finish
from tuneproof.workflow.images import apptainer_arguments
from tuneproof.workflow.launch import AGAIN, SCRATCH_VARIABLE, Launch


def launch_for(workflow: Any, config: dict[str, Any]) -> Launch:
    if not workflow.is_main_process:  # A job on a cluster, which is passed the settings below.
        return Launch.saved(Launch.inherited_scratch())
    deployment = workflow.deployment_settings
    launch = Launch.from_config(config, demands_images=DeploymentMethod.APPTAINER in deployment.deployment_method)
    if contained := [stage for stage in launch.pending.values() if stage.image]:
        deployment.imply_deployment_method(DeploymentMethod.APPTAINER)
        deployment.apptainer_args += f" {apptainer_arguments(contained)}"
    return launch


def logged(command: str) -> str:
    """A job's log is a copy of its progress. What must outlive the start is in the stage's own log.txt."""
    return "exec 2> >(trap '' INT TERM; tee {log:q} >&2); " + command


def on_start(workflow: Any, logger: Any, launch: Launch) -> None:
    launch.save()
    os.environ[SCRATCH_VARIABLE] = str(launch.scratch.resolve())
    # From here on the workers say what is happening, unless they are on other machines or more is asked for.
    if not (workflow.non_local_exec or workflow.output_settings.verbose or workflow.output_settings.printshellcmds):
        logger.setLevel(logging.WARNING)
        # A worker that fails has said why in one line, which a dump of its shell command would bury.
        logger.addFilter(lambda record: not _is_about_a_failed_command(record))


def on_error(launch: Launch) -> None:
    """`rule all` reports, but after a failed job it never runs."""
    if (launch.scratch / AGAIN).exists():
        shutil.rmtree(launch.scratch)
        del os.environ[SCRATCH_VARIABLE]
        os.execv(sys.executable, sys.orig_argv)
    if launch.scratch.exists():
        finish(launch.scratch, is_whole=False)


def _is_about_a_failed_command(record: logging.LogRecord) -> bool:
    return getattr(record, "event", None) == "job_error" or "CalledProcessError" in str(record.msg)
