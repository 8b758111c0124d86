"""Shows a leaderboard in the terminal."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tuneproof.leaderboard.board import Board
from tuneproof.leaderboard.tables import HEADINGS, absences, by_model, caption, cells

UNWRAPPED = 1000


def show(name: str, board: Board, stream: TextIO) -> None:
    console = Console(
        file=stream, highlight=False, markup=False, emoji=False, width=None if stream.isatty() else UNWRAPPED
    )
    for model, rows in by_model(board).items():
        columns = [
            Column(text, justify="left" if i < 3 else "right", overflow="fold") for i, text in enumerate(HEADINGS)
        ]
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for row, following in zip(rows, [*rows[1:], rows[-1]], strict=True):
            table.add_row(*map(Text, cells(row)), end_section=following.task != row.task)
        console.print(f"\n{name}: {model}", style="bold")
        console.print(table)
    if board.rows:
        console.print(caption(board))
    for heading, lines in absences(board).items():
        console.print(f"\n{heading}", style="bold red")
        for line in lines:
            console.print(f"  {line}", soft_wrap=True)
