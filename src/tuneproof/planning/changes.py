"""Explains why a stage must run again."""

import json
from collections.abc import Iterator
from typing import Any

from tuneproof.stages.job import Stage
from tuneproof.stages.receipts import PREFIX, RECEIPT, RECIPE
from tuneproof.stages.store import Store
from tuneproof.storage import Frozen


class Change(Frozen):
    field: str
    before: Any
    after: Any


def differences(before: Any, after: Any, field: str = "") -> Iterator[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from differences(before.get(key), after.get(key), f"{field}.{key}".lstrip("."))
    elif before != after:
        yield Change(field=field, before=before, after=after)


class History:
    """The finished stages of a results folder, by their readable names."""

    def __init__(self, store: Store) -> None:
        self._recipes: dict[str, list[Any]] = {}
        finished = [folder for folder in store if (folder / RECEIPT).exists() and (folder / RECIPE).exists()]
        for folder in sorted(finished, key=lambda folder: -(folder / RECEIPT).stat().st_mtime):
            self._recipes.setdefault(folder.name[:-PREFIX], []).append(folder / RECIPE)

    def changes(self, stage: Stage) -> list[Change]:
        """Against the most similar finished stage of the same name; the latest of equals. Empty for a new one."""
        recipe, options = stage.recipe.plain(), []
        for path in self._recipes.get(stage.folder.name[:-PREFIX], []):
            try:
                options.append(list(differences(json.loads(path.read_bytes()), recipe)))
            except ValueError:
                continue  # A damaged recipe explains nothing; `verify` reports it.
        return min(options, key=len, default=[])
