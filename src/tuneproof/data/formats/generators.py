"""Makes a task's rows with reasoning-gym. Its scorers are not used, because some of them execute model output."""

import dataclasses
import json
from importlib import metadata

from tuneproof.data.formats.table import Rows, Table
from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.data.sources import Generator
from tuneproof.errors import InputError, suggest

DRAWS_PER_ROW = 20


def open_generator(source: Generator) -> Table:
    """Return the rows that were first made on this machine: a seed does not fix the order of Python's sets."""
    note = note_path(source.plain(), metadata.version("reasoning-gym"))
    if not (rows := read_note(note)):
        write_note(note, json.dumps(rows := list(generated_rows(source))))
    return Table(lambda: ((place, row) for place, row in rows), is_ragged=True)


def generated_rows(source: Generator) -> Rows:
    from reasoning_gym.factory import DATASETS, create_dataset  # Takes seconds, so only on use.

    if source.generator not in DATASETS:
        raise InputError(f"{source}: reasoning-gym has no such generator. {suggest(source.generator, DATASETS)}")
    known = {field.name for field in dataclasses.fields(DATASETS[source.generator][1])} - {"size", "seed"}
    if unknown := sorted(source.options.keys() - known):
        raise InputError(f"{source}: unknown option {unknown[0]!r}. {suggest(unknown[0], known)}")
    seen: set[str] = set()
    try:
        for item in create_dataset(
            source.generator, size=source.size * DRAWS_PER_ROW, seed=source.seed, **source.options
        ):
            if item["question"] not in seen:
                seen.add(item["question"])
                yield f"item {len(seen)}", json.loads(json.dumps(item, default=str))
            if len(seen) == source.size:
                return
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"{source}: it refuses its options ({error}). Correct `options`.") from None
    raise InputError(f"{source}: it gave only {len(seen)} distinct questions. Lower `size`, or widen `options`.")
