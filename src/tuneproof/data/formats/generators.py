"""Makes a task's rows with reasoning-gym. Its scorers are not used, because some of them execute model output."""

import dataclasses
import json
from importlib import metadata

from pydantic import Field, JsonValue

from tuneproof.data.formats.table import Rows, Table
from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.errors import InputError, suggest
from tuneproof.settings import DataSeed
from tuneproof.storage import Frozen

DRAWS_PER_ROW = 20


class Generator(Frozen):
    generator: str
    size: int = Field(default=1000, ge=1, le=10_000_000)
    """The number of distinct questions."""
    seed: DataSeed = 0
    options: dict[str, JsonValue] = Field(default_factory=dict)

    def __str__(self) -> str:
        return f"generator {self.generator!r}"

    def table(self) -> Table:
        """Return the rows that were first made on this machine: a seed does not fix the order of Python's sets."""
        note = note_path(self.plain(), metadata.version("reasoning-gym"))
        if not (rows := read_note(note)):
            write_note(note, json.dumps(rows := list(self.rows())))
        return Table(lambda: ((place, row) for place, row in rows), is_ragged=True)

    def rows(self) -> Rows:
        from reasoning_gym.factory import DATASETS, create_dataset  # Takes seconds, so only on use.

        if self.generator not in DATASETS:
            raise InputError(f"{self}: reasoning-gym has no such generator. {suggest(self.generator, DATASETS)}")
        known = {field.name for field in dataclasses.fields(DATASETS[self.generator][1])} - {"size", "seed"}
        if unknown := sorted(self.options.keys() - known):
            raise InputError(f"{self}: unknown option {unknown[0]!r}. {suggest(unknown[0], known)}")
        seen: set[str] = set()
        try:
            for item in create_dataset(self.generator, size=self.size * DRAWS_PER_ROW, seed=self.seed, **self.options):
                if item["question"] not in seen:
                    seen.add(item["question"])
                    yield f"item {len(seen)}", json.loads(json.dumps(item, default=str))
                if len(seen) == self.size:
                    return
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"{self}: it refuses its options ({error}). Correct `options`.") from None
        raise InputError(f"{self}: it gave only {len(seen)} distinct questions. Lower `size`, or widen `options`.")
