"""Writes a leaderboard's files. Users' names and labels stay text in each."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.page.render import render_page
from tuneproof.leaderboard.schema import Board, ScoreRow
from tuneproof.leaderboard.tables import TextTable, absences, caption, sections, superseded
from tuneproof.storage import write_atomically

NESTED = {"lift_interval", "parent_lift_interval", "pass_at", "classes", "records"}


def write_tables(folder: Path, leaderboard: Leaderboard) -> None:
    for name, text in render(leaderboard).items():
        write_atomically(folder / name, text)


def render(leaderboard: Leaderboard) -> dict[str, str]:
    return {
        "leaderboard.json": leaderboard.board.model_dump_json(indent=1) + "\n",
        "leaderboard.csv": _csv(leaderboard.board),
        "leaderboard.md": _markdown(leaderboard.name, leaderboard.board),
        "leaderboard.html": render_page(leaderboard),
    }


def _csv(board: Board) -> str:
    lines = []
    for row in board.rows:
        line: dict[str, Any] = {}
        for key, value in row.model_dump().items():
            if key.endswith("_interval"):
                line[key.replace("interval", "low")], line[key.replace("interval", "high")] = value or (None, None)
            elif key not in NESTED:
                line[key] = _inert(value) if isinstance(value, str) else value
        line |= {"seeds": len(row.seeds)} | {f"pass@{k}": value for k, value in row.pass_at.items()}
        lines.append(line | {f"class: {name}": value for name, value in row.classes.items()})
    table = (
        pd.DataFrame(lines, dtype=object)
        if lines
        else pd.DataFrame(columns=[key for key in ScoreRow.model_fields if key not in NESTED])
    )
    return table.to_csv(index=False, lineterminator="\n")


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def _markdown(name: str, board: Board) -> str:
    blocks = [f"# {escaped(name)}", escaped(caption(board))]
    for section in sections(board):
        blocks += [f"## {escaped(section.title)}", *markdown_table(section.ranking)]
        blocks += [block for sheet in section.details for block in (f"### {sheet.title}", *markdown_table(sheet))]
    blocks += [
        block
        for sheet in absences(board) + superseded(board)
        for block in (f"## {sheet.title}", *markdown_table(sheet))
    ]
    return "\n\n".join(blocks) + "\n"


def markdown_table(sheet: TextTable) -> list[str]:
    rule = ["---:" if is_numeric else "---" for is_numeric in sheet.numeric]
    rows = [list(map(escaped, sheet.headings)), rule, *([escaped(cell.text) for cell in row] for row in sheet.rows)]
    return ["\n".join(f"| {' | '.join(row)} |" for row in rows), *([escaped(sheet.note)] if sheet.note else [])]


def escaped(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Brackets are harmless unless they make a link, and an underscore inside a word is no emphasis.
    return re.sub(r"[\\`*|~#$!]|\](?=[(\[:])|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", text)
