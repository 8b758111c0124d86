"""`tuneproof leaderboard` rebuilds each pipeline's tables from its records, or with `--check` compares the two."""

import sys
from pathlib import Path

from tuneproof.errors import Exit, InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.checking import altered_records, check_index, check_tables
from tuneproof.leaderboard.render.files import write_tables
from tuneproof.leaderboard.render.index import INDEX, has_index, write_index
from tuneproof.leaderboard.render.terminal import show
from tuneproof.records.files import MANIFEST
from tuneproof.records.finding import pipelines_in
from tuneproof.records.upgrading import upgrade, upgrade_advice
from tuneproof.streams import harmless


def rebuild(results: Path, check: bool, upgrades: bool = False) -> Exit:
    if check and upgrades:
        raise InputError("--check writes nothing, and --upgrade rewrites the records. Give one of them.")
    folders = pipelines_in(results)
    if check:
        code = _check(results, folders)
    elif upgrades:
        code = _upgrade(results, folders)
    else:
        code = _write(results, folders, shows=True)
    for advice in filter(None, map(upgrade_advice, folders)):
        print(harmless(f"note: {advice}"), file=sys.stderr)
    return code


def _write(results: Path, folders: list[Path], shows: bool) -> Exit:
    for folder in folders:
        leaderboard = build_leaderboard(folder)
        write_tables(folder, leaderboard)
        if shows:
            show(leaderboard, sys.stdout)
    if folders != [results]:
        write_index(results)
    elif has_index(above := results.resolve().parent):  # One pipeline's folder may lie anywhere, so it starts no index.
        write_index(above)
    return Exit.FINE


def _upgrade(results: Path, folders: list[Path]) -> Exit:
    # An edited record would get a new digest, and one that is left out would keep its plain hashes.
    if faults := [fault for folder in folders for fault in altered_records(folder)]:
        return _refuse([*faults, "nothing was rewritten."])
    for folder in folders:
        print(harmless(f"Rewrote {upgrade(folder)} records of {folder.resolve().name} in format 2."))
    return _write(results, folders, shows=False)


def _check(results: Path, folders: list[Path]) -> Exit:
    orphans = {path.parent for path in results.glob("*/leaderboard.*")} - set(folders)
    faults = [f"{folder} has tables but no {MANIFEST}. Restore it, or remove the folder." for folder in sorted(orphans)]
    faults += [fault for folder in folders for fault in altered_records(folder) + check_tables(folder)]
    faults += check_index(results)
    if faults:
        return _refuse(faults)
    print(f"The tables of {', '.join(folder.resolve().name for folder in folders)} match their records.")
    if (results / INDEX).exists() and not has_index(results):
        print(f"{results / INDEX} is not tuneproof's, and was not checked.")
    return Exit.FINE


def _refuse(faults: list[str]) -> Exit:
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return Exit.REJECTED
