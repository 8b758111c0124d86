"""`tuneproof leaderboard`."""

import sys
from pathlib import Path

from tuneproof.errors import Exit, InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.files import render, write_tables
from tuneproof.leaderboard.records import MANIFEST, RecordStore, pipeline_folders, read_record
from tuneproof.leaderboard.terminal import show


def rebuild(results: Path, check: bool) -> Exit:
    if not (folders := pipeline_folders(results)):
        raise InputError(f"{results}: no pipeline has left a {MANIFEST} here. Run one, or name another --results.")
    orphans = {path.parent for path in results.glob("*/leaderboard.*")} - set(folders) if check else set()
    faults = [f"{folder} has tables but no {MANIFEST}. Restore it, or remove the folder." for folder in sorted(orphans)]
    for folder in folders:
        leaderboard = build_leaderboard(folder)
        if not check:
            write_tables(folder, leaderboard)
            show(leaderboard, sys.stdout)
            continue
        faults += [
            f"{path} does not match its digest. Restore it."
            for path in RecordStore(folder).paths
            if not read_record(path)
        ]
        for file, text in render(leaderboard).items():
            if not (folder / file).exists() or (folder / file).read_bytes() != text.encode():
                faults.append(f"{folder / file} is not what the records give. Run `tuneproof leaderboard`.")
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    if check and not faults:
        print(f"The tables of {', '.join(folder.resolve().name for folder in folders)} match their records.")
    return Exit.REJECTED if faults else Exit.FINE
