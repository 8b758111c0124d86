"""Reads the two replies of a preference pair from a row's columns, for DPO, and the prompt that they start with."""

from tuneproof.data.cells import BadRow, as_text, named
from tuneproof.data.example import Example
from tuneproof.data.formats.table import Row
from tuneproof.data.shapes.rows.answers import reply_text
from tuneproof.data.shapes.rows.turns import last_reply
from tuneproof.errors import InputError, suggest

CHOSEN = ("chosen", "chosen_response", "preferred_output")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
FIRST_CJK = "\u2e80"
"""Chinese and Japanese have no spaces, so a prompt may end after any of their characters."""


def replies(example: Example, rejected: str) -> tuple[str, str]:
    """Return the chosen reply and the rejected one. Without a column for it, the first is what SFT would teach."""
    loser = column_in(example.row, REJECTED if rejected == REJECTED[0] else (rejected,))
    if loser is None:
        remedy = f'{suggest(rejected, example.row)} Name it as `rejected`, or set `pairs = "rollouts"`.'
        raise InputError(f"{example.place}: there is no column {rejected!r} with the rejected reply. {remedy}")
    winner = column_in(example.row, CHOSEN)
    chosen, other = _reply(example, winner) if winner else example.target, _reply(example, loser)
    if chosen != example.target and chosen.removeprefix(example.prompt).strip() == example.target:
        return example.target, other.removeprefix(example.prompt).strip()  # Both texts start with the prompt.
    return chosen, other


def shared_start(row: Row, column: str) -> tuple[str, str]:
    """Return the words with which the chosen text and the rejected one both start, and the rest of the chosen."""
    chosen, rejected = as_text(row.get(column)), as_text(row.get(column_in(row, REJECTED) or ""))
    end = 0
    for position, (ours, theirs) in enumerate(zip(f"{chosen} ", f"{rejected} ", strict=False), start=1):
        if ours != theirs:
            break
        if ours.isspace() or ours >= FIRST_CJK:
            end = position
    if not end:
        remedy = "Add a `prompt` column, or start both texts with the prompt."
        raise BadRow(f"the chosen text and the rejected one start differently, so there is no prompt. {remedy}")
    return chosen[:end].strip(), chosen[end:].strip()


def column_in(row: Row, names: tuple[str, ...]) -> str | None:
    return next((column for name in names for column in named([name], row)), None)


def _reply(example: Example, column: str) -> str:
    try:
        reply = last_reply(example.row[column])
    except BadRow as error:
        raise InputError(f"{example.place}, column {column!r}: {error}") from None
    return reply_text(example.row[column], example.prompt) if reply is None else reply
