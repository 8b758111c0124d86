"""The last job, also after a failure: publishes what finished, shows the table, and picks the exit code."""

import os
import shutil
import sys
from pathlib import Path

from tuneproof.errors import Exit, InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.files import write_tables
from tuneproof.leaderboard.publishing import publish
from tuneproof.leaderboard.records import read_manifest
from tuneproof.leaderboard.terminal import show
from tuneproof.planning.plan import Plan
from tuneproof.proof.evidence import ADAPTER
from tuneproof.stages.job import FAILURE, Failure
from tuneproof.stages.receipts import require_intact
from tuneproof.streams import tolerate_any_locale
from tuneproof.workflow.launch import Launch


def finish(scratch: Path, is_whole: bool) -> Exit:
    """`is_whole` says that Snakemake did all that it was asked to."""
    try:
        plan = Launch.saved(scratch).plan
        if (scratch / FAILURE).exists():
            return _report([("", Failure.read(scratch / FAILURE))])
        failures = [
            (f"{stage.recipe.kind} {stage.label}: ", Failure.read(note))
            for stage in plan.pending()
            if (note := scratch / stage.folder.name / FAILURE).exists()
        ]
        try:
            has_rejections = _show_results(plan)
            failures += _unpublished(plan)
        except InputError as error:
            return _report([*failures, ("", Failure(exit=Exit.BAD_INPUT, message=str(error)))])
        except OSError as error:
            message = f"cannot write to {plan.results} ({error.strerror}). Mend that and run the same command again."
            return _report([*failures, ("", Failure(exit=Exit.CRASH, message=message))])
        return _report(failures) or (Exit.CRASH if not is_whole else Exit.REJECTED if has_rejections else Exit.FINE)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _show_results(plan: Plan) -> bool:
    folder = publish(plan)
    write_tables(folder, leaderboard := build_leaderboard(folder))
    show(leaderboard, sys.stdout)
    places = {folder / "leaderboard.html": "Leaderboard"}
    for target in plan.runs:
        if target.train and target.prove and target.prove.state() == "rejected":
            places[target.train.folder] = "Evidence"
        elif target.train and target.role == "ranked" and target.eval.state() == "done":
            places[target.train.folder / ADAPTER] = "Adapter"
    print()
    for path, kind in places.items():
        print(f"{kind:<12} {_short(path)}" + " (also .md, .csv and .json)" * (kind == "Leaderboard"))
    sys.stdout.flush()
    return bool(leaderboard.board.rejected)


def _unpublished(plan: Plan) -> list[tuple[str, Failure]]:
    """Runs that finished but got no record, which only damaged files can cause."""
    missing = {entry.eval for entry in read_manifest(plan.results / plan.name).entries if entry.record is None}
    unrecorded = [target for target in plan.runs if target.eval.recipe.fingerprint in missing]
    finished = [target for target in unrecorded if all(stage.state() == "done" for stage in target.stages())]
    failures = []
    for target in finished:
        try:
            for stage in target.stages():
                require_intact(stage.folder)
        except InputError as error:
            failures.append((f"{target.label}: ", Failure(exit=Exit.REJECTED, message=str(error))))
    return failures


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _report(failures: list[tuple[str, Failure]]) -> Exit:
    for where, failure in failures:
        print(f"error: {where}{failure.message}", file=sys.stderr)
    return min((failure.exit for _, failure in failures), default=Exit.FINE)


if __name__ == "__main__":
    tolerate_any_locale()
    sys.exit(finish(Path(sys.argv[1]), is_whole=True))
