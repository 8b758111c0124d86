"""Ends a start, also after a failure: publishes what finished, shows the table, and picks the exit code."""

import shutil
import sys
from pathlib import Path

from tuneproof.errors import Exit, InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.render.files import write_tables
from tuneproof.leaderboard.render.index import write_index
from tuneproof.leaderboard.render.terminal import show
from tuneproof.planning.plan import Plan
from tuneproof.proof.evidence import ADAPTER
from tuneproof.records.earlier_scores import describe, repeats_in
from tuneproof.records.files import read_manifest
from tuneproof.records.publishing import publish
from tuneproof.records.tuned import TUNED, write_tuned
from tuneproof.records.upgrading import upgrade_advice
from tuneproof.stages.failure import DISK_IS_FULL, KEPT, Failure, failure_of, full_disk, full_disks
from tuneproof.stages.receipts import require_intact
from tuneproof.streams import harmless, short_path
from tuneproof.workflow.launch import Launch

Failures = list[tuple[str, Failure]]
"""Each with the words that say where it happened."""
NO_SIGNAL = {"no_reward_variance", "too_little_signal"}
"""A race finds out whether a run has a signal, as a gate does. None is its answer, and nothing for the user to mend."""


def finish(launch: Launch, is_whole: bool) -> Exit:
    """Report, and remove the scratch folder. `is_whole` says that Snakemake did all that it was asked to."""
    results, has_rejections = launch.rounds.plan.results, False
    failures = _failures_of_jobs(launch)
    if not is_whole:
        failures += [("", failure) for failure in full_disks(launch.scratch.folder, results)]
    try:
        if launch.prepared.exists():
            launch.rounds.replan()
            has_rejections = _show_results(launch)
            failures += _unpublished(launch.rounds.asked) + (_overlooked(launch) if is_whole and not failures else [])
    except (InputError, OSError) as error:
        failures.append(("", failure_of(error, results)))
    finally:
        shutil.rmtree(launch.scratch.folder, ignore_errors=True)
    if failures:
        return _report(failures)
    if not is_whole:
        return Exit.CRASH
    return Exit.REJECTED if has_rejections else Exit.FINE


def _failures_of_jobs(launch: Launch) -> Failures:
    places = {stage.folder.name: f"{stage.title}: " for job in launch.jobs.values() for stage in job.stages}
    notes = [(where, launch.scratch.failure_file(name)) for name, where in {"prepare": "", **places}.items()]
    failures = [(where, _failure_in(note)) for where, note in notes if note.exists()]
    return [*failures, ("", launch.failure)] if launch.failure else failures


def _failure_in(note: Path) -> Failure:
    try:
        return Failure.read(note)
    except ValueError:  # The note is written in place, and there was no room for all of it.
        return full_disk(Path.cwd())


def _show_results(launch: Launch) -> bool:
    """Publish and show the whole pipeline. Return whether a run that was asked for is rejected for a fault."""
    folder = publish(launch.rounds.plan, asked := launch.rounds.asked)
    write_tables(folder, leaderboard := build_leaderboard(folder))
    write_index(folder.parent)
    write_tuned(launch.rounds.plan, folder)
    show(leaderboard, sys.stdout)
    places = {}
    for run in asked.runs:
        if rejected := [each for each in run.rounds() if each.prove.state() == "rejected"]:
            places[rejected[0].train.folder] = "Evidence"
        elif run.train and run.role == "ranked" and run.eval.state() == "done":
            places[run.train.folder / ADAPTER] = "Adapter"
    print(f"\nLeaderboard  {short_path(folder / 'leaderboard.html')} (also .md, .csv and .json)")
    if launch.rounds.plan.races and (folder / TUNED).exists():
        print(f"Settings     {short_path(folder / TUNED)}")
    for path, kind in places.items():
        print(f"{kind:<12} {short_path(path)}")
    if advice := upgrade_advice(folder):
        print(harmless(advice))
    if repeats := repeats_in(folder, scored={stage.folder for job in launch.jobs.values() for stage in job.stages}):
        print(harmless("\n" + describe(repeats)))
    sys.stdout.flush()
    names = {(run.label.task, run.label.run) for run in asked.runs}
    return any(
        (run.task, run.run) in names and not (leaderboard.board.races and NO_SIGNAL.intersection(run.codes))
        for run in leaderboard.board.rejected
    )


def _unpublished(plan: Plan) -> Failures:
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


def _overlooked(launch: Launch) -> Failures:
    """Return a stage that is due and had no job, as when a shared disk showed a decision's receipt late."""
    had_jobs = {stage.folder for job in launch.jobs.values() for stage in job.stages}
    failure = Failure(exit=Exit.CRASH, message=f"it became due after the last round was planned. {KEPT}")
    return [(f"{stage.title}: ", failure) for stage in launch.rounds.asked.due() if stage.folder not in had_jobs][:1]


def _report(failures: Failures) -> Exit:
    """Print each failure, but a full disk only once: it fails every job that follows."""
    repeats = [index for index, (_, failure) in enumerate(failures) if DISK_IS_FULL in failure.message][1:]
    for index, (where, failure) in enumerate(failures):
        if index not in repeats:
            print(f"error: {where}{failure.message}", file=sys.stderr)
    return min(failure.exit for _, failure in failures)
