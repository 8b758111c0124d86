"""This module shows a leaderboard's rankings in the terminal, after `tuneproof run` and `tuneproof leaderboard`."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.tables import TextTable, caption, sections, unscored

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
    for table in unscored(board):
        console.print(f"\n{table.title}", style="bold red")
        _print(console, table)


def _print(console: Console, table: TextTable) -> None:
    columns = [
        Column(Text(heading), justify="right" if is_numeric else "left", overflow="fold")
        for heading, is_numeric in zip(table.headings, table.numeric, strict=True)
    ]
    drawn = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in table.rows:
        drawn.add_row(*(Text(cell.text) for cell in row))
    console.print(drawn)
    if table.note:
        console.print(table.note, style="dim")
