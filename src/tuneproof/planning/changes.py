"""Explains why a stage must run again, for `tuneproof plan`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tuneproof.stages.receipts import PREFIX, RECIPE
from tuneproof.stages.stage import Stage
from tuneproof.stages.store import Store
from tuneproof.storage import Frozen, digest


class Change(Frozen):
    field: str
    before: Any
    after: Any

    @property
    def is_of_code(self) -> bool:
        """Whether the identity of a worker or of a built-in grader has changed."""
        return self.field.rpartition(".")[2] == "code"


def differences(before: Any, after: Any, field: str = "") -> Iterator[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            if key != "code" or before.get("name") == after.get("name"):  # Another grader has other code anyway.
                yield from differences(before.get(key), after.get(key), f"{field}.{key}".lstrip("."))
    elif _is_list_of_tables(before) and _is_list_of_tables(after) and len(before) == len(after):
        yield from differences(dict(enumerate(before)), dict(enumerate(after)), field)
    elif before != after:
        yield Change(field=field, before=before, after=after)


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


class History:
    """Compares stages with the earlier ones of the same name in a results folder."""

    def __init__(self, store: Store) -> None:
        self._recipes: dict[str, list[Any]] = {}
        self._predecessors: dict[str, set[str]] = {}
        """For each fingerprint, the earlier ones that differ from it only by tuneproof's own version."""
        paths = [folder / RECIPE for folder in store if (folder / RECIPE).exists()]
        for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
            with suppress(ValueError):  # A damaged recipe explains nothing; `verify` reports it.
                self._recipes.setdefault(path.parent.name[:-PREFIX], []).append(json.loads(path.read_bytes()))

    def explain(self, stage: Stage) -> tuple[list[Change], bool]:
        """Return the changes from the most similar earlier stage, and whether tuneproof's version causes them all.

        Ask about every stage, finished or not, in the order in which they run. A new stage has no changes.
        """
        recipe = stage.recipe.plain()
        earlier = [other for other in self._recipes.get(stage.folder.name[:-PREFIX], []) if other != recipe]
        options = {digest(other): list(differences(other, recipe)) for other in earlier}
        edits = {key: sum(not self._is_by_version(change) for change in changes) for key, changes in options.items()}
        predecessors = self._predecessors.setdefault(stage.recipe.fingerprint, set())
        predecessors.update(key for key in edits if not edits[key])
        closest = min(options, key=lambda key: (edits[key], len(options[key])), default=None)
        return (options[closest], not edits[closest]) if closest else ([], False)

    def _is_by_version(self, change: Change) -> bool:
        """Return whether the change is in tuneproof's code, or from one stage's fingerprint to its successor's."""
        if isinstance(change.after, list) and isinstance(change.before, list):  # These may be a sweep's candidates.
            inner = differences(dict(enumerate(change.before)), dict(enumerate(change.after)))
            return all(self._is_by_version(part) for part in inner)
        return (
            change.is_of_code
            or change.field == "engine"
            or str(change.before) in self._predecessors.get(str(change.after), ())
        )
