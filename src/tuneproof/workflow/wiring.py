"""Joins a launch to the Snakemake that runs it: what its targets, flags and profile ask for, and what it must be told.

The Snakefile calls it. Only this module and profiles.py import Snakemake, and they rely on its pinned version.
"""

import atexit
import gc
import json
import logging
import os
import signal
import sys
import threading
from argparse import Namespace
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from snakemake.logging import logger
from snakemake.settings.types import DeploymentMethod

from tuneproof.config.pipeline import RUN_TABLES
from tuneproof.config.site import Site
from tuneproof.errors import Exit, InputError, is_out_of_room
from tuneproof.records.files import MANIFEST
from tuneproof.stages.failure import failure_of
from tuneproof.stages.scratch import REQUEST_VARIABLE, SCRATCH_VARIABLE, Scratch
from tuneproof.streams import tolerate_any_locale
from tuneproof.workflow.cautions import warn, work_left
from tuneproof.workflow.launch import JobFiles, Launch
from tuneproof.workflow.mounts import apptainer_arguments
from tuneproof.workflow.profiles import ALL_CORES, RUN_KEYS, parse_flags, require_slurm, site_of
from tuneproof.workflow.rounds import Rounds

REPORTED = Path(".snakemake", "report")


def launch_for(workflow: Any, config: dict[str, Any]) -> JobFiles:
    """Return what the rules read: the planned launch or, inside a job on a cluster, only its job files."""
    gc.set_threshold(200_000, 50, 100)  # Plans and records are many objects and no cycles.
    atexit.register(gc.freeze)  # The last search for cycles among Snakemake's modules only delays the end.
    logging.raiseExceptions = False  # On a full disk, each line for Snakemake's log would print its tracebacks.
    tolerate_any_locale()
    # A gate samples as an evaluation does, so it gets what the profile gives those, unless that names it too.
    for by_rule in (workflow.resource_settings.overwrite_threads, workflow.resource_settings.overwrite_resources):
        if "prove_and_evaluate" in by_rule:
            by_rule.setdefault("gate", by_rule["prove_and_evaluate"])
    if not workflow.is_main_process:
        return JobFiles(_inherited_scratch())
    try:
        launch = _planned(workflow, config)
    except (InputError, OSError) as error:
        failure = failure_of(error, Path.cwd())
        print(f"error: {failure.message}", file=sys.stderr)
        raise SystemExit(failure.exit) from None
    except KeyboardInterrupt:
        raise SystemExit(Exit.CRASH) from None
    if contained := [stage for stage in launch.pending if stage.image]:
        workflow.deployment_settings.imply_deployment_method(DeploymentMethod.APPTAINER)
        workflow.deployment_settings.apptainer_args += f" {apptainer_arguments(contained)}"
    if _is_a_report():  # It would warn of each scratch file.
        logger.addFilter(lambda record: not str(record.msg).startswith("Missing metadata"))
    elif REQUEST_VARIABLE in os.environ:
        left = work_left(launch.rounds.asked)
        news = f"{left} to do. The jobs' logs go to {launch.logs}" if left else "nothing to do"
        print(f"{launch.rounds.plan.name}: {news}.", file=sys.stderr)
        _leave_the_terminal_to_the_workers()
    return launch


def _planned(workflow: Any, config: dict[str, Any]) -> Launch:
    site, flags = site_of(_arguments(), config), _arguments()
    request = json.loads(os.environ.get(REQUEST_VARIABLE, "{}"))
    config = RUN_KEYS | config | request
    patterns = config["only"] if isinstance(config["only"], list) else [config["only"]]
    targets = set(flags.targets)
    make_rounds = partial(
        Rounds,
        Path(str(config["pipeline"])),
        Path(str(config["results"])),
        site,
        patterns=list(map(str, patterns)),
        methods=set() if "all" in targets else targets & RUN_TABLES.keys(),
        cores=_settle_cores(workflow, site),
    )
    launch = Launch(_inherited_scratch() if request else Scratch.new(), make_rounds)
    folder = launch.rounds.plan.results / launch.rounds.plan.name
    if _is_a_report() and not (folder / MANIFEST).exists():
        raise InputError(f"{folder}: there is no leaderboard to report. Run the pipeline first.")
    if launch.pending and not flags.dryrun:
        require_slurm(flags)
    warn(launch.rounds)
    return launch


def _settle_cores(workflow: Any, site: Site) -> int:
    """Make `--cores all` mean what a container's quota allows, and on a cluster no limit: the login node's is none."""
    if _arguments().cores == ALL_CORES:
        cores = None if site.is_cluster else site.cores()
        workflow.global_resources["_cores"] = workflow.resource_settings.cores = cores
    return workflow.global_resources["_cores"].value or 1


@cache
def _arguments() -> Namespace:
    """Return Snakemake's command line. Snakemake 9.27 tells a workflow its targets only once the rules are fixed."""
    program = Path(sys.argv[0])  # Through Snakemake's Python API, the arguments are another program's.
    return parse_flags(sys.argv[1:] if "snakemake" in (program.name, program.parent.name) else [])


def _is_a_report() -> bool:
    return bool(_arguments().report or _arguments().reporter) and not _arguments().report_after_run


def _inherited_scratch() -> Scratch:
    """Return it with a relative path, as it was made: Snakemake knows a job's files by their names."""
    return Scratch(Path(os.path.relpath(os.environ[SCRATCH_VARIABLE])))


def reported_files(launch: Launch) -> list[Path]:
    """Return the leaderboard's files if a report is asked for. They are made anew, so that records alone will do."""
    folder = launch.rounds.plan.results / launch.rounds.plan.name
    if not ((_arguments().report or _arguments().reporter) and (folder / MANIFEST).exists()):
        return []
    from tuneproof.leaderboard.board import build_leaderboard  # A job on a cluster needs neither scipy nor the page.
    from tuneproof.leaderboard.render.files import write_tables

    write_tables(REPORTED, build_leaderboard(folder))
    return sorted(REPORTED.glob("leaderboard.*"))


def logged(command: str) -> str:
    """Return the command, with its progress copied to the job's log. A worker's other output is in its stage's log.

    It replaces the shell, which a signal would end at once: Snakemake must wait until the worker has saved its step.
    """
    return f"exec 2> >(trap '' INT TERM; tee -a {{log:q}} >&2 2>/dev/null); exec {command} >&2"


def on_start(workflow: Any, launch: Launch) -> None:
    if _runs_on_this_machine():
        # Under its limit on jobs a second, Snakemake 9.27 adds a timer for each finished job, and each one wakes the
        # scheduler every second for the rest of the run. After 200 jobs, that took a quarter of a core.
        workflow.scheduler.job_rate_limiter = None
    _stop_on_sigterm(workflow.scheduler, launch.scratch)
    launch.start()
    os.environ[SCRATCH_VARIABLE] = str(launch.scratch.folder.resolve())
    _leave_the_terminal_to_the_workers()


def on_end(launch: Launch, is_whole: bool) -> None:
    from tuneproof.workflow.finish import finish  # A job on a cluster needs neither scipy nor the page.

    if code := finish(launch, is_whole):
        raise SystemExit(code)


def _stop_on_sigterm(scheduler: Any, scratch: Scratch) -> None:
    """Run Snakemake's handler in a thread of its own.

    In Snakemake 9.27 it takes a lock that the interrupted thread holds between two jobs, and then waits for good.
    """
    signals: SimpleQueue[int] = SimpleQueue()

    def handle(number: int, frame: object) -> None:
        scratch.stop()
        signals.put(number)

    threading.Thread(target=lambda: scheduler.exit_gracefully(signals.get()), daemon=True).start()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handle)


def _runs_on_this_machine() -> bool:
    return _arguments().executor in (None, "local")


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
