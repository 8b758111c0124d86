"""Checks a pipeline's stored tables against its records, for `tuneproof leaderboard --check`.

A table passes only if this version rebuilds it byte for byte, but for the line ends, which git may change.
"""

import re
from pathlib import Path

from tuneproof.leaderboard.board import build_leaderboard, writer_version
from tuneproof.leaderboard.render.files import render
from tuneproof.leaderboard.render.index import INDEX, has_index, render_index
from tuneproof.records.files import RecordStore, read_record


def altered_records(folder: Path) -> list[str]:
    """Return a message for each of a pipeline's records that is not what was published."""
    altered = [path for path in RecordStore(folder).paths if not read_record(path)]
    return [f"{path} does not match its digest. Restore it." for path in altered]


def check_tables(folder: Path) -> list[str]:
    """Return what is wrong with a pipeline's tables."""
    tables = render(build_leaderboard(folder))
    return [fault for name, text in tables.items() for fault in _check_file(folder / name, text, "the records")]


def check_index(results: Path) -> list[str]:
    """Return what is wrong with the index, if tuneproof wrote one."""
    return _check_file(results / INDEX, render_index(results), "the pipelines' tables") if has_index(results) else []


def _check_file(path: Path, expected: str, source: str) -> list[str]:
    stored = _with_lf(path.read_bytes()) if path.is_file() else b""
    if stored == _with_lf(expected.encode()):
        return []
    if not stored:
        return [f"{path} is missing or empty. Run `tuneproof leaderboard`."]
    is_ours = writer_version().encode() in stored
    why = "" if is_ours else f" in this version, {writer_version()}, which it does not name as its writer"
    return [f"{path} is not what {source} give{why}. Run `tuneproof leaderboard`."]


def _with_lf(data: bytes) -> bytes:
    return re.sub(rb"\r+\n", b"\n", data)
