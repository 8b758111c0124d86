"""Joins a launch to the Snakemake that runs it: what its targets, flags and profile ask for, and what it must be told.

The Snakefiles and rules.smk call it. It is the only module that imports Snakemake.
"""

import atexit
import gc
import io
import json
import logging
import os
import shutil
import signal
import sys
import threading
from argparse import Namespace
from contextlib import redirect_stderr
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from snakemake.cli import parse_args
from snakemake.dag import DAG
from snakemake.logging import logger
from snakemake.settings.types import DeploymentMethod

from tuneproof.config.pipeline import RUN_TABLES, Site
from tuneproof.errors import Exit, InputError, is_out_of_room
from tuneproof.records.files import MANIFEST
from tuneproof.stages.stopping import mark_stopped
from tuneproof.workflow.launch import AGAIN, AGENDA, REQUEST_VARIABLE, SCRATCH_VARIABLE, Launch, plan_to_run
from tuneproof.workflow.mounts import apptainer_arguments
from tuneproof.workflow.selection import select

DEFAULTS = {"pipeline": "pipelines/quickstart/pipeline.toml", "results": "results", "device": "auto", "only": []}
"""These are the keys of `--config`."""
REPORTED = Path(".snakemake", "report")


def launch_for(workflow: Any, config: dict[str, Any]) -> Launch:
    atexit.register(gc.freeze)  # The last search for cycles among Snakemake's modules only delays the end.
    logging.raiseExceptions = False  # On a full disk, each line for Snakemake's log would print its tracebacks.
    if not workflow.is_main_process:  # This is a job on a cluster, which is passed the settings below.
        return Launch.saved(_inherited_scratch())
    deployment = workflow.deployment_settings
    try:
        launch = _planned(config, demands_images=DeploymentMethod.APPTAINER in deployment.deployment_method)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(Exit.BAD_INPUT) from None
    if contained := [stage for stage in launch.pending.values() if stage.image]:
        deployment.imply_deployment_method(DeploymentMethod.APPTAINER)
        deployment.apptainer_args += f" {apptainer_arguments(contained)}"
    # In `--dag`, Snakemake 9.27 leaves out each wildcard that a job shares with one that it waits for.
    DAG.new_wildcards = lambda dag, job: set(job.wildcards.items())
    if _is_a_report():  # It would warn of each scratch file.
        logger.addFilter(lambda record: not str(record.msg).startswith("Missing metadata"))
    elif REQUEST_VARIABLE in os.environ:
        print(_opening(launch), file=sys.stderr)
        _leave_the_terminal_to_the_workers()
    return launch


@cache
def _arguments() -> Namespace:
    """Return Snakemake's command line. Snakemake 9.27 tells a workflow its targets only once the rules are fixed."""
    program = Path(sys.argv[0])  # Through Snakemake's Python API, the arguments are another program's.
    with redirect_stderr(io.StringIO()):  # It would name the profiles a second time.
        return parse_args(sys.argv[1:] if "snakemake" in (program.name, program.parent.name) else [])[1]


def _is_a_report() -> bool:
    return bool(_arguments().report or _arguments().reporter) and not _arguments().report_after_run


def _inherited_scratch() -> Path:
    """Return the scratch folder as a relative path, as it was made: Snakemake knows a job's files by their names."""
    return Path(os.path.relpath(os.environ[SCRATCH_VARIABLE]))


def _planned(config: dict[str, Any], demands_images: bool) -> Launch:
    if unknown := config.keys() - DEFAULTS.keys():
        raise InputError(f"--config: unknown key {min(unknown)!r}. Choose from: {', '.join(DEFAULTS)}.")
    request = json.loads(os.environ.get(REQUEST_VARIABLE, "{}"))
    config = DEFAULTS | config | request
    if config["device"] not in ("auto", "cpu", "cuda"):
        raise InputError(f"--config: unknown device {config['device']!r}. Choose from: auto, cpu, cuda.")
    site = Site(device=config["device"], demands_images=demands_images)
    scratch = _inherited_scratch() if request else None
    if scratch and site == Site() and (scratch / AGENDA).exists():  # `tuneproof run` has planned already.
        plan = Launch.saved(scratch).plan
    else:
        plan = plan_to_run(Path(str(config["pipeline"])), Path(str(config["results"])), site)
    if _is_a_report() and not (plan.results / plan.name / MANIFEST).exists():
        raise InputError(f"{plan.results / plan.name}: there is no leaderboard to report. Run the pipeline first.")
    patterns = config["only"] if isinstance(config["only"], list) else [config["only"]]
    targets = set(_arguments().targets)
    methods = set() if targets & {"all", "stages"} else targets & RUN_TABLES.keys()
    return Launch(plan, scratch, select(plan, list(map(str, patterns)), methods))


def _opening(launch: Launch) -> str:
    # What follows a sweep is pending for every candidate, but runs only for the winner.
    stages = {stage.folder for stage in launch.pending.values() if stage.when.is_expected()}
    if not stages:
        return f"{launch.plan.name}: nothing to do."
    unfinished = [run.label for run in launch.asked.runs if any(stage.folder in stages for stage in run.stages())]
    runs = {(label.model, label.task, label.run) for label in unfinished}
    amounts = [
        f"{count} {noun}{'' if count == 1 else 's'}" for count, noun in [(len(runs), "run"), (len(stages), "stage")]
    ]
    return f"{launch.plan.name}: {' in '.join(amounts)} to do. The jobs' logs go to {launch.logs}."


def reported_files(launch: Launch) -> list[Path]:
    """Return the leaderboard's files if a report is asked for. They are made anew, so that records alone will do."""
    folder = launch.plan.results / launch.plan.name
    if not ((_arguments().report or _arguments().reporter) and (folder / MANIFEST).exists()):
        return []
    from tuneproof.leaderboard.board import build_leaderboard  # Most starts need neither scipy nor the page here.
    from tuneproof.leaderboard.render.files import write_tables

    write_tables(REPORTED, build_leaderboard(folder))
    return sorted(REPORTED.glob("leaderboard.*"))


def logged(command: str) -> str:
    """Return the command, with its progress copied to the job's log. A worker's other output is in its stage's log."""
    return "exec 2> >(trap '' INT TERM; tee -a {log:q} >&2 2>/dev/null); " + command


def on_start(workflow: Any, launch: Launch) -> None:
    if _runs_on_this_machine():
        # Under its limit on jobs a second, Snakemake 9.27 adds a timer for each finished job, and each one wakes the
        # scheduler every second for the rest of the run. After 200 jobs, that took a quarter of a core.
        workflow.scheduler.job_rate_limiter = None
    _stop_on_sigterm(workflow.scheduler, launch.scratch)
    launch.save()
    if _jobs_are_alike():
        launch.save_backlog()
    os.environ[SCRATCH_VARIABLE] = str(launch.scratch.resolve())
    _leave_the_terminal_to_the_workers()


def _stop_on_sigterm(scheduler: Any, scratch: Path) -> None:
    """Run Snakemake's handler in a thread of its own.

    In Snakemake 9.27 it takes a lock that the interrupted thread holds between two jobs, and then waits for good.
    """
    signals: SimpleQueue[int] = SimpleQueue()

    def handle(number: int, frame: object) -> None:
        mark_stopped(scratch)
        signals.put(number)

    threading.Thread(target=lambda: scheduler.exit_gracefully(signals.get()), daemon=True).start()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handle)


def _runs_on_this_machine() -> bool:
    return _arguments().executor in (None, "local")


def _jobs_are_alike() -> bool:
    """Return whether one job may do another's work: both run here, and the command treats no rule differently."""
    flags = _arguments()
    sets_rules_apart = flags.set_threads or flags.set_resources or flags.until or flags.omit_from
    return _runs_on_this_machine() and not sets_rules_apart


def on_success(launch: Launch) -> None:
    if launch.plan.is_outdated():
        _start_again(launch)


def on_error(launch: Launch) -> None:
    """Report in place of `rule all`, which never runs after a failed job."""
    from tuneproof.workflow.finish import finish

    if (launch.scratch / AGAIN).exists():
        _start_again(launch)
    if launch.scratch.exists():
        finish(launch.scratch, is_whole=False)


def _start_again(launch: Launch) -> None:
    shutil.rmtree(launch.scratch)
    del os.environ[SCRATCH_VARIABLE]
    os.execv(sys.executable, sys.orig_argv)


def _leave_the_terminal_to_the_workers() -> None:
    """Keep Snakemake's own progress to its log file, unless the workers are on other machines or more is asked for."""
    flags = _arguments()
    if _runs_on_this_machine() and not (flags.dryrun or flags.verbose or flags.printshellcmds):
        for handler in logger.handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    # A worker that fails has said why in one line, which a dump of its shell command would bury.
    is_a_dump = getattr(record, "event", None) == "job_error" or "CalledProcessError" in str(record.msg)
    return record.levelno >= logging.WARNING and not is_a_dump and not is_out_of_room(record.msg)
