"""Reads the two replies of a preference pair from a row's columns, for DPO."""

from tuneproof.data.example import Example
from tuneproof.data.rows.cells import BadRow, as_text
from tuneproof.data.rows.turns import last_reply
from tuneproof.errors import InputError, suggest

CHOSEN = "chosen"


def replies(example: Example, rejected: str) -> tuple[str, str]:
    """Return the chosen reply and the rejected one. Without a column `chosen`, the first is what SFT would teach."""
    columns = {name.strip().casefold(): name for name in example.row}
    if rejected.casefold() not in columns:
        remedy = f'{suggest(rejected, example.row)} Name it as `rejected`, or set `pairs = "rollouts"`.'
        raise InputError(f"{example.place}: there is no column {rejected!r} with the rejected reply. {remedy}")
    winner = _reply(example, columns[CHOSEN]) if CHOSEN in columns else example.target
    return winner, _reply(example, columns[rejected.casefold()])


def _reply(example: Example, column: str) -> str:
    try:
        reply = last_reply(example.row[column])
    except BadRow as error:
        raise InputError(f"{example.place}, column {column!r}: {error}") from None
    return as_text(example.row[column]) if reply is None else reply
