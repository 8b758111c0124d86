"""Writes results/index.html, which leads to every pipeline's page and gives each conclusion.

It reads each pipeline's leaderboard.json and not its records, so a run of one pipeline never waits for the statistics
of the others, or fails on their damage.
"""

from pathlib import Path

from tuneproof.leaderboard.board import writer_version
from tuneproof.leaderboard.render.page.render import fill
from tuneproof.leaderboard.schema import LeaderboardData
from tuneproof.records.files import pipeline_folders
from tuneproof.storage import write_atomically

INDEX = "index.html"
SIGNATURE = b'<meta name="generator" content="tuneproof">'


def has_index(results: Path) -> bool:
    """Tell whether there is an index that tuneproof wrote."""
    return (results / INDEX).is_file() and SIGNATURE in (results / INDEX).read_bytes()


def write_index(results: Path) -> None:
    """Write the index, unless the user has a file of their own under its name."""
    if has_index(results) or not (results / INDEX).exists():
        write_atomically(results / INDEX, render_index(results))


def render_index(results: Path) -> str:
    folders = [folder for folder in pipeline_folders(results) if (folder / "leaderboard.html").is_file()]
    pipelines = {folder.name: _stored_board(folder) for folder in folders}
    return fill(INDEX, name="Results", pipelines=pipelines, written_by=writer_version())


def _stored_board(folder: Path) -> LeaderboardData | None:
    """Return a pipeline's leaderboard.json, or None if that needs to be rebuilt."""
    try:
        return LeaderboardData.read(folder / "leaderboard.json")
    except (OSError, ValueError):
        return None
