"""Finds all the data that a finished training learnt from, by the stored recipes, for importing.py and `clean`."""

from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.stages.receipts import RECIPE, read_receipt
from tuneproof.stages.store import Store
from tuneproof.storage import read_object


class Lineage(NamedTuple):
    stages: list[Path]
    """The training, those that it starts from or is taught by, and the stages that wrote their demonstrations."""
    data: list[Path]
    """The data stages of their prompts and shots."""
    is_complete: bool
    """None of those has been removed."""


class Lineages:
    def __init__(self, store: Store) -> None:
        self._store = store
        frozen = [stage for stage in store if stage.name.startswith("data-") and read_receipt(stage)]
        self._by_examples = {read_object(stage / RECIPE).get("examples"): stage for stage in frozen}

    def of(self, training: str) -> Lineage:
        """Return the lineage of the training with this fingerprint."""
        stages: dict[str, Path | None] = {}
        data: dict[str, Path | None] = {}
        waiting = [training]
        while waiting:
            fingerprint = waiting.pop()
            stage = stages[fingerprint] = self._finished(fingerprint)
            earlier, examples = _sources(read_object(stage / RECIPE) if stage else {})
            waiting += [each for each in earlier if each not in stages]
            # Earlier releases named a data stage by its fingerprint.
            data |= {each: self._by_examples.get(each) or self._finished(each) for each in examples}
        is_complete = all([*stages.values(), *data.values()])
        return Lineage(list(filter(None, stages.values())), list(filter(None, data.values())), is_complete)

    def _finished(self, fingerprint: str) -> Path | None:
        stage = self._store.find(fingerprint)
        return stage if stage and read_receipt(stage) and read_object(stage / RECIPE) else None


def _sources(recipe: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the earlier stages that a train or teach stage draws on, and the digests of its examples."""
    teacher = recipe.get("teacher") or recipe  # A teach stage's own model is the teacher.
    shots = (teacher.get("prompt") or {}).get("shots") or {}
    earlier = [recipe.get("parent"), recipe.get("demonstrations"), teacher.get("train")]
    examples = [recipe.get("data"), recipe.get("unlabelled"), shots.get("data")]
    return list(filter(None, earlier)), list(filter(None, examples))
