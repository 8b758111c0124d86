"""Finds the records that runs keep although the software or the device has changed, for publishing.py.

Another version of a library gives every stage another fingerprint. Whoever adds one run on their own machine would then
supersede all the others, which they did not ask for. So recipes are compared here without what the machine decides.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.errors import InputError
from tuneproof.planning.changes import differences
from tuneproof.records.concealing import concealed
from tuneproof.records.files import Record, RecordStore, read_manifest, read_record
from tuneproof.storage import digest

OF_THE_MACHINE = ("runtime", "software", "engine", "seen")
"""The fields of a recipe that the machine decides. What an imported model has seen is known only where the stages of
its training are."""
CHOSEN = ("quantization", "fast_path")
"""The fields of a runtime that are always the user's choice."""
LINKS = ("train", "parent", "demonstrations")
"""The fields that hold another stage's fingerprint."""


class Kept(NamedTuple):
    name: str
    """The record's file."""
    record: Record
    made_with: list[str]
    """What differs from this machine, as the record has it: "jinja2 3.1.4", "device cuda"."""


class EarlierRecords:
    """The records in a pipeline's folder, by what they would be on any machine.

    `planned` has the recipes of all the plan's runs, since a run may build on any of them.
    """

    def __init__(self, folder: Path, planned: Iterable[Record]) -> None:
        found = ((path.name, read_record(path)) for path in RecordStore(folder).paths)
        records = {name: concealed(record) for name, record in found if record}
        self._recipes = {
            each.fingerprints[kind]: recipe
            for record in (*records.values(), *map(concealed, planned))
            for each in record.rounds
            for kind, recipe in each.recipes.items()
        }
        ranked: set[str | None] = set()
        with suppress(InputError, OSError):
            ranked = {entry.record for entry in read_manifest(folder).entries}
        by_precedence = sorted(records, key=lambda name: (name in ranked, records[name].date or ""))
        self._by_design = {self._design_of(records[name]): (name, records[name]) for name in by_precedence}

    def like(self, planned: Record) -> Kept | None:
        """Return the score, or for recipes that end with a proof the rejection, that differs only by its machine."""
        if not (found := self._by_design.get(self._design_of(planned := concealed(planned)))):
            return None
        return Kept(*found, made_with=list(dict.fromkeys(_made_with(found[1], planned))))

    def _design_of(self, record: Record) -> str:
        return digest([self._design(record.recipes.get(kind)) for kind in ("prove", "eval")])

    def _design(self, part: Any) -> Any:
        """Return a part of a recipe without the machine, and with each stage that it names spelt out likewise."""
        if not isinstance(part, dict):
            return part
        if "kind" in part:  # It is a recipe. The keys of its parts may be the user's own names.
            chosen = {field: (part.get("runtime") or {}).get(field) for field in CHOSEN}
            part = {field: part[field] for field in part if field not in OF_THE_MACHINE} | chosen
        linked = {field: self._recipes.get(str(part[field]), part[field]) for field in LINKS if field in part}
        return {field: self._design(value) for field, value in (part | linked).items()}


def _made_with(record: Record, planned: Record) -> Iterator[str]:
    for kind in sorted(record.recipes.keys() & planned.recipes.keys()):
        for field in ("runtime", "software"):
            for change in differences(record.recipes[kind].get(field), planned.recipes[kind].get(field)):
                name = change.field.rpartition(".")[2]
                if change.before is not None:
                    yield "another image" if name == "container" else f"{name} {change.before}"
