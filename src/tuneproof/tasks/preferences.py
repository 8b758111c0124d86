"""The rejected reply of a preference pair. The chosen one is the example's answer."""

from tuneproof.errors import InputError, suggest
from tuneproof.tasks.example import Example


def rejected_reply(example: Example, column: str) -> str:
    names = [name for name in example.row if name.strip().casefold() == column.casefold()]
    if not names:
        remedy = f'{suggest(column, example.row)} Name it as `rejected`, or set `pairs = "rollouts"`.'
        raise InputError(f"{example.place}: there is no column {column!r} with the rejected reply. {remedy}")
    match example.row[names[0]]:
        case str(text) | [*_, {"role": "assistant", "content": str(text)}] if text.strip():
            return text.strip()
        case int() | float() as number:
            return str(number)
    raise InputError(f"{example.place}: {column!r} is no text, and no turns that end in a reply. Fill it in.")
