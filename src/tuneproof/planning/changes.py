"""Explains why a stage must run again, for `tuneproof plan`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuneproof.stages.job import Stage
from tuneproof.stages.receipts import PREFIX, RECIPE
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
    """Compares stages with the earlier ones of the same name. It must be asked in the order in which they run."""

    def __init__(self, store: Store) -> None:
        self._recipes: dict[str, list[Path]] = {}
        self._outdated: set[str] = set()
        """These are the fingerprints that are new only because tuneproof's own code is."""
        recipes = [folder / RECIPE for folder in store if (folder / RECIPE).exists()]
        for path in sorted(recipes, key=lambda path: -path.stat().st_mtime):
            self._recipes.setdefault(path.parent.name[:-PREFIX], []).append(path)

    def explain(self, stage: Stage) -> tuple[list[Change], bool]:
        """Return the fields that changed, and whether tuneproof's own version is the reason for all of them."""
        changes = self._changes(stage)
        is_by_version = bool(changes) and all(map(self._follows_from_the_version, changes))
        if is_by_version:
            self._outdated.add(stage.recipe.fingerprint)
        return changes, is_by_version

    def _changes(self, stage: Stage) -> list[Change]:
        """Compare with the most similar earlier stage, and of equals with the latest. A new stage has no changes."""
        recipe, options = stage.recipe.plain(), []
        for path in self._recipes.get(stage.folder.name[:-PREFIX], []):
            try:
                options.append(list(differences(json.loads(path.read_bytes()), recipe)))
            except ValueError:
                continue  # A damaged recipe explains nothing; `verify` reports it.
        return min(filter(None, options), key=len, default=[])

    def _follows_from_the_version(self, change: Change) -> bool:
        """Return whether the change is in tuneproof's code, or only in the fingerprints of outdated stages."""
        if isinstance(change.after, list) and isinstance(change.before, list):  # These are a sweep's candidates.
            inner = differences(dict(enumerate(change.before)), dict(enumerate(change.after)))
            return all(map(self._follows_from_the_version, inner))
        return change.field in ("code", "engine") or str(change.after) in self._outdated
