"""Shows a leaderboard's conclusions and rankings in the terminal, after `run` and `leaderboard`."""

from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.render.phrases import caption, conclusion_heading
from tuneproof.leaderboard.render.tables import TextTable, across_tasks, sections, unscored
from tuneproof.streams import harmless

UNWRAPPED = 10_000
DISPENSABLE = (["Each seed"], ["Method"], ["Parent", "Lift over parent"], ["Model"])
"""A ranking that is too wide loses these columns in this order, but Model not if runs share a name."""


def console_for(stream: TextIO) -> Console:
    width = None if stream.isatty() else UNWRAPPED
    return Console(file=stream, highlight=False, markup=False, emoji=False, width=width)


def show(leaderboard: Leaderboard, stream: TextIO) -> None:
    console, board = console_for(stream), leaderboard.board
    for conclusion in board.conclusions:
        answer, *reasons = conclusion.text.split("\n")
        console.print(harmless(f"\n{conclusion_heading(board, conclusion)}"), style="bold")
        console.print(harmless(answer), style="bold")
        for line in reasons:
            console.print(harmless(f"- {line}"))
        for note in conclusion.notes:
            console.print(harmless(note), style="dim")
    for section in sections(board):
        console.print(harmless(f"\n{leaderboard.name}: {section.title}"), style="bold")
        print_table(console, _narrowed(section.ranking, console.width))
    for table in across_tasks(board):
        console.print(f"\n{table.title}", style="bold")
        print_table(console, table)
    if board.rows:
        console.print(harmless(f"\n{caption(board)}"), style="dim")
    for table in unscored(board):
        console.print(f"\n{table.title}", style="bold red")
        print_table(console, table)


def _narrowed(table: TextTable, width: int) -> TextTable:
    """Leave columns out until no cell has to wrap, or none can be spared, and name them in the table's note."""
    texts = [table.headings, *([cell.text for cell in row] for row in table.rows)]
    widths = {column[0]: max(map(cell_len, column)) + 2 for column in zip(*texts, strict=True)}
    has_namesakes = len({row[table.headings.index("Run")].text for row in table.rows}) < len(table.rows)
    for headings in DISPENSABLE:
        if sum(widths.values()) - 2 > width and not (has_namesakes and "Model" in headings):
            widths = {heading: size for heading, size in widths.items() if heading not in headings}
    if not (dropped := [heading for heading in table.headings if heading not in widths]):
        return table
    rows = [[row[table.headings.index(heading)] for heading in widths] for row in table.rows]
    note = f"{table.note} leaderboard.md also has the columns {', '.join(dropped)}."
    return table._replace(headings=list(widths), rows=rows, note=note)


def print_table(console: Console, table: TextTable) -> None:
    columns = [
        Column(Text(harmless(heading)), justify="right" if is_numeric else "left", overflow="fold")
        for heading, is_numeric in zip(table.headings, table.numeric, strict=True)
    ]
    drawn = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in table.rows:
        drawn.add_row(*(Text(harmless(cell.text)) for cell in row))
    console.print(drawn)
    if table.note:
        console.print(harmless(table.note), style="dim")
    for warning in table.warnings:
        console.print(harmless(warning), style="yellow")
