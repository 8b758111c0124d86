"""This module writes results/index.html, which leads to every pipeline's page and gives each conclusion.

It reads each pipeline's leaderboard.json and not its records, so a run of one pipeline never waits for the statistics
of the others, or fails on their damage.
"""

from pathlib import Path

from pydantic import BaseModel

from tuneproof.leaderboard.board import writer_version
from tuneproof.leaderboard.render.page.render import fill
from tuneproof.records.files import pipeline_folders
from tuneproof.storage import write_atomically

INDEX = "index.html"
SIGNATURE = b'<meta name="generator" content="tuneproof">'


class _Row(BaseModel):
    task: str
    model: str | None
    run: str
    rank: int | None
    score: float


class _Conclusion(BaseModel):
    task: str
    text: str


class _Rejection(BaseModel):
    run: str | None


class _Summary(BaseModel):
    """This is what the index shows of a leaderboard.json, whichever version wrote it."""

    rows: list[_Row]
    conclusions: list[_Conclusion] = []
    rejected: list[_Rejection] = []


def has_index(results: Path) -> bool:
    """Tell whether there is an index that tuneproof wrote."""
    return (results / INDEX).is_file() and SIGNATURE in (results / INDEX).read_bytes()


def write_index(results: Path) -> None:
    """Write the index, unless the user has a file of their own under its name."""
    if has_index(results) or not (results / INDEX).exists():
        write_atomically(results / INDEX, render_index(results))


def render_index(results: Path) -> str:
    folders = [folder for folder in pipeline_folders(results) if (folder / "leaderboard.html").is_file()]
    pipelines = {folder.name: _summary(folder) for folder in folders}
    return fill(INDEX, name="Results", pipelines=pipelines, written_by=writer_version())


def _summary(folder: Path) -> _Summary:
    try:
        return _Summary.model_validate_json((folder / "leaderboard.json").read_bytes())
    except (OSError, ValueError):
        return _Summary(rows=[])
