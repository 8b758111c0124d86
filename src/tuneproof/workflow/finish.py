"""Ends a start, also after a failure: publishes what finished, shows the table, and picks the exit code.

`rule all` runs it as the last job, and `tuneproof run` calls it once Snakemake has ended.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tuneproof.errors import Exit, InputError, is_out_of_room
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.render.files import write_tables
from tuneproof.leaderboard.render.index import write_index
from tuneproof.leaderboard.render.terminal import show
from tuneproof.planning.plan import Plan
from tuneproof.proof.evidence import ADAPTER
from tuneproof.records.earlier_scores import describe, repeats_in
from tuneproof.records.files import read_manifest
from tuneproof.records.publishing import publish
from tuneproof.records.upgrading import upgrade_advice
from tuneproof.stages.failure import DISK_IS_FULL, FAILURE, Failure, full_disk
from tuneproof.stages.receipts import require_intact
from tuneproof.streams import harmless, tolerate_any_locale
from tuneproof.workflow.launch import Launch, title

SPARE_BYTES = 2**20


def finish(scratch: Path, is_whole: bool) -> Exit:
    """Report, and remove the scratch folder. `is_whole` says that Snakemake did all that it was asked to."""
    try:
        launch = Launch.saved(scratch)
        if (scratch / FAILURE).exists():
            return _report([("", Failure.read(scratch / FAILURE))])
        failures = [
            (f"{title(launch.plan, stage)}: ", _failure_in(scratch / stage.folder.name))
            for stage in launch.asked.pending()
            if (scratch / stage.folder.name / FAILURE).exists()
        ]
        if not is_whole:
            failures += _full_disks(scratch, launch.plan.results)
        try:
            has_rejections = _show_results(launch)
            failures += _unpublished(launch.asked)
        except InputError as error:
            return _report([*failures, ("", Failure(exit=Exit.BAD_INPUT, message=str(error)))])
        except OSError as error:
            if is_out_of_room(error):
                return _report([*failures, ("", full_disk(launch.plan.results))])
            message = (
                f"cannot write to {launch.plan.results} ({error.strerror}). Mend that and run the same command again."
            )
            return _report([*failures, ("", Failure(exit=Exit.CRASH, message=message))])
        if failures:
            return _report(failures)
        if not is_whole:
            return Exit.CRASH
        return Exit.REJECTED if has_rejections else Exit.FINE
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def report_full_disk(*folders: Path) -> None:
    if failures := _full_disks(*folders):
        _report(failures)


def _full_disks(*folders: Path) -> list[tuple[str, Failure]]:
    """Try to write to each folder, because a job on a full disk may have had no room to say why it failed."""
    for folder in folders:
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(SPARE_BYTES))
        except OSError as error:
            if is_out_of_room(error):
                return [("", full_disk(folder.resolve()))]
    return []


def _failure_in(folder: Path) -> Failure:
    try:
        return Failure.read(folder / FAILURE)
    except ValueError:  # The note is written in place, and there was no room for all of it.
        return full_disk(Path.cwd())


def _show_results(launch: Launch) -> bool:
    """Publish and show the whole pipeline. Return whether a run that was asked for is rejected."""
    folder = publish(launch.plan)
    write_tables(folder, leaderboard := build_leaderboard(folder))
    write_index(folder.parent)
    show(leaderboard, sys.stdout)
    places = {}
    for run in launch.asked.runs:
        if run.train and run.prove and run.prove.state() == "rejected":
            places[run.train.folder] = "Evidence"
        elif run.train and run.role == "ranked" and run.eval.state() == "done":
            places[run.train.folder / ADAPTER] = "Adapter"
    print(f"\nLeaderboard  {short_path(folder / 'leaderboard.html')} (also .md, .csv and .json)")
    if launch.plan.is_outdated():
        print("Runs that follow a sweep are still to be planned, and are not listed. Run the same command again.")
    for path, kind in places.items():
        print(f"{kind:<12} {short_path(path)}")
    if advice := upgrade_advice(folder):
        print(harmless(advice))
    if repeats := repeats_in(folder, scored={stage.folder for stage in launch.pending.values()}):
        print(harmless("\n" + describe(repeats)))
    sys.stdout.flush()
    asked = {(run.label.task, run.label.run) for run in launch.asked.runs}
    return any((run.task, run.run) in asked for run in leaderboard.board.rejected)


def _unpublished(plan: Plan) -> list[tuple[str, Failure]]:
    """Return the runs that finished but got no record, which only damaged files can cause."""
    missing = {entry.eval for entry in read_manifest(plan.results / plan.name).entries if entry.record is None}
    failures = []
    for run in plan.runs:
        if run.eval.recipe.fingerprint in missing and all(stage.state() == "done" for stage in run.stages()):
            try:
                for stage in run.stages():
                    require_intact(stage.folder)
            except InputError as error:
                failures.append((f"{run.label}: ", Failure(exit=Exit.REJECTED, message=str(error))))
    return failures


def short_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _report(failures: list[tuple[str, Failure]]) -> Exit:
    """Print each failure, but a full disk only once: it fails every job that follows."""
    repeats = [index for index, (_, failure) in enumerate(failures) if DISK_IS_FULL in failure.message][1:]
    for index, (where, failure) in enumerate(failures):
        if index not in repeats:
            print(f"error: {where}{failure.message}", file=sys.stderr)
    return min(failure.exit for _, failure in failures)


if __name__ == "__main__":
    tolerate_any_locale()
    if not Launch.saved(Path(sys.argv[1])).plan.is_outdated():  # Otherwise Snakemake starts again, and ends then.
        sys.exit(finish(Path(sys.argv[1]), is_whole=True))
