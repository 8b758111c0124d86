"""Shows a leaderboard's rankings in the terminal."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.tables import TextTable, absences, caption, sections

UNWRAPPED = 10_000


def show(leaderboard: Leaderboard, stream: TextIO) -> None:
    console = Console(
        file=stream, highlight=False, markup=False, emoji=False, width=None if stream.isatty() else UNWRAPPED
    )
    board = leaderboard.board
    for section in sections(board):
        console.print(f"\n{leaderboard.name}: {section.title}", style="bold")
        _print(console, section.ranking)
    if board.rows:
        console.print(f"\n{caption(board)}", style="dim")
    for sheet in absences(board):
        console.print(f"\n{sheet.title}", style="bold red")
        _print(console, sheet)


def _print(console: Console, sheet: TextTable) -> None:
    columns = [
        Column(Text(heading), justify="right" if is_numeric else "left", overflow="fold")
        for heading, is_numeric in zip(sheet.headings, sheet.numeric, strict=True)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in sheet.rows:
        table.add_row(*(Text(cell.text) for cell in row))
    console.print(table)
    if sheet.note:
        console.print(sheet.note, style="dim")
