"""Writes a leaderboard as JSON, CSV and Markdown. Users' names stay text in each."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from tuneproof.leaderboard.board import Absent, Board, Row
from tuneproof.recipe.pipeline import BASE
from tuneproof.storage import write_atomically

CSV_COLUMNS = [
    *("model", "task", "run", "method", "score", "lift", "lift_low", "lift_high"),
    *("parent", "parent_lift", "parent_lift_low", "parent_lift_high", "items", "seeds", "seeds_planned"),
]
HEADINGS = ["Task", "Run", "Method", "Score", "Lift over base", "Lift over parent", "Seeds"]


def write_tables(folder: Path, board: Board) -> None:
    for name, text in render(folder.resolve().name, board).items():
        write_atomically(folder / name, text)


def render(name: str, board: Board) -> dict[str, str]:
    return {
        "leaderboard.json": board.model_dump_json(indent=1) + "\n",
        "leaderboard.csv": _csv(board),
        "leaderboard.md": _markdown(name, board),
    }


def cells(row: Row) -> list[str]:
    """A row for people, under `HEADINGS`."""
    seeds = str(len(row.seeds)) if len(row.seeds) == row.seeds_planned else f"{len(row.seeds)} of {row.seeds_planned}"
    over_parent = f"{_points(row.parent_lift, row.parent_lift_interval)} ({row.parent})" if row.parent else ""
    trained = [_points(row.lift, row.lift_interval), over_parent, seeds] if row.run != BASE else ["", "", ""]
    return [row.task, row.run, row.method, f"{row.score:.1%}", *trained]


def caption(board: Board) -> str:
    note = " With one seed, the variance between seeds is unmeasured." * any(len(row.seeds) == 1 for row in board.rows)
    return f"Scores on the {board.split} split. Lifts are paired, in points, with 95% intervals.{note}"


def by_model(board: Board) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in board.rows:
        groups.setdefault(row.model, []).append(row)
    return groups


def absences(board: Board) -> dict[str, list[str]]:
    """Under a heading each, the runs that have no score."""
    models = {*by_model(board), *(run.model for run in [*board.rejected, *board.blocked, *board.unfinished])}

    def name(run: Absent) -> str:
        seed = "" if run.seed is None else f" seed {run.seed}"
        return f"{run.task}/{run.run}{seed}" + (f" on {run.model}" if len(models) > 1 else "")

    sections = {
        "Rejected": [f"{name(run)}: {reason}" for run in board.rejected for reason in run.reasons],
        "Blocked by a rejected run": list(map(name, board.blocked)),
        "Unfinished": list(map(name, board.unfinished)),
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def _points(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None or interval is None:
        return "unknown"
    return f"{100 * value:+.1f} [{100 * interval[0]:+.1f}, {100 * interval[1]:+.1f}]"


def _csv(board: Board) -> str:
    records = []
    for row in board.rows:
        record: dict[str, Any] = {key: _inert(value) if isinstance(value, str) else value for key, value in row}
        for key in ("lift", "parent_lift"):
            record[f"{key}_low"], record[f"{key}_high"] = record[f"{key}_interval"] or (None, None)
        records.append(record | {"seeds": len(row.seeds)})
    return pd.DataFrame(records, columns=CSV_COLUMNS).to_csv(index=False, lineterminator="\n")


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def _markdown(name: str, board: Board) -> str:
    lines = [f"# {_escaped(name)}", "", caption(board)]
    for model, rows in by_model(board).items():
        table = [HEADINGS, ["---"] * 3 + ["---:"] * 4, *(map(_escaped, cells(row)) for row in rows)]
        lines += ["", f"## {_escaped(model)}", "", *(f"| {' | '.join(row)} |" for row in table)]
    for heading, entries in absences(board).items():
        lines += ["", f"## {heading}", "", *(f"- {_escaped(entry)}" for entry in entries)]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Brackets are harmless unless they make a link, and an underscore inside a word is no emphasis.
    return re.sub(r"[\\`*|~#$!]|\](?=[(\[:])|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", text)
