"""Writes a leaderboard's four files when a run ends, and for `leaderboard`. Users' names stay plain text in each."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.render.page.render import render_page
from tuneproof.leaderboard.render.phrases import caption, conclusion_heading
from tuneproof.leaderboard.render.tables import CODE, TextTable, across_tasks, sections, superseded, unscored
from tuneproof.leaderboard.schema import Conclusion, LeaderboardData, ScoreRow
from tuneproof.storage import write_atomically
from tuneproof.streams import inert

NESTED = {"lift_interval", "parent_lift_interval", "pass_at", "classes", "records", "probing", "curve"}


def write_tables(folder: Path, leaderboard: Leaderboard) -> None:
    for name, text in render(leaderboard).items():
        write_atomically(folder / name, text)


def render(leaderboard: Leaderboard) -> dict[str, str]:
    """Return the text of each file, by its name."""
    return {
        "leaderboard.json": leaderboard.board.model_dump_json(indent=1) + "\n",
        "leaderboard.csv": _csv(leaderboard.board),
        "leaderboard.md": _markdown(leaderboard.name, leaderboard.board),
        "leaderboard.html": render_page(leaderboard),
    }


def _csv(board: LeaderboardData) -> str:
    lines = list(map(_csv_line, board.rows))
    headings = [key for line in lines for key in line] or [key for key in ScoreRow.model_fields if key not in NESTED]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*dict.fromkeys(headings), "written_by"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(line | {"written_by": board.written_by} for line in lines)
    return text.getvalue()


def _csv_line(row: ScoreRow) -> dict[str, Any]:
    line: dict[str, Any] = {}
    for key, value in row.model_dump().items():
        if key.endswith("_interval"):
            line[key.replace("interval", "low")], line[key.replace("interval", "high")] = value or (None, None)
        elif key not in NESTED:
            line[key] = inert(value) if isinstance(value, str) else value
    line["seeds"] = len(row.seeds)
    line["seed_scores"] = " ".join(map(str, row.seed_scores))
    line["kept_steps"] = " ".join(map(str, row.kept_steps))
    line["warnings"] = " ".join(warning.code for warning in row.warnings)
    line |= {f"pass@{k}": value for k, value in row.pass_at.items()}
    line |= {f"class: {name}": value for name, value in row.classes.items()}
    return line | {f"probing_{kind}_{key}": value for kind, probing in row.probing.items() for key, value in probing}


def _markdown(name: str, board: LeaderboardData) -> str:
    blocks = [f"# {escaped(name)}"]
    for conclusion in board.conclusions:
        blocks += [f"**{escaped(conclusion_heading(board, conclusion))}**", markdown_conclusion(conclusion)]
    blocks.append(escaped(caption(board)))
    for section in sections(board):
        blocks += [f"## {escaped(section.title)}", markdown_table(section.ranking)]
        blocks += [f"### {table.title}\n\n{markdown_table(table)}" for table in section.replies + section.training]
    others = across_tasks(board) + unscored(board) + superseded(board)
    blocks += [f"## {table.title}\n\n{markdown_table(table)}" for table in others]
    return "\n\n".join([*blocks, f"Written by tuneproof {board.written_by}."]) + "\n"


def markdown_conclusion(conclusion: Conclusion) -> str:
    answer, *reasons = map(prose, conclusion.text.split("\n"))
    blocks = [answer, "\n".join(f"- {line}" for line in reasons), prose(" ".join(conclusion.notes))]
    return "\n\n".join(filter(None, blocks))


def markdown_table(table: TextTable) -> str:
    rule = ["---:" if is_numeric else "---" for is_numeric in table.numeric]
    cells = ([(prose if cell.kind == "prose" else escaped)(cell.text) for cell in row] for row in table.rows)
    rows = [list(map(escaped, table.headings)), rule, *cells]
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([text, *(prose(note) for note in (table.note, *table.warnings) if note)])


def prose(text: str) -> str:
    """Return Markdown for tuneproof's own sentences. Their code stays code, and all else is shown as it is."""
    parts = CODE.split(" ".join(text.split()))
    return "".join(f"`{part}`" if index % 2 else _without_markup(part) for index, part in enumerate(parts))


def escaped(text: str) -> str:
    """Return Markdown that shows `text` as it is, on one line."""
    return _without_markup(" ".join(text.split()))


def _without_markup(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Brackets are harmless unless they make a link, and an underscore inside a word is no emphasis.
    return re.sub(r"[\\`*|~#$!]|\](?=[(\[:])|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", text)
