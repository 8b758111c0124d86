"""What planning needs to know about each split, whether or not it has been frozen yet."""

from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.recipe.freezing import freeze, source_name
from tuneproof.recipe.integrity import require_intact
from tuneproof.recipe.plan import Plan
from tuneproof.tasks.example import Example, read_examples

SAMPLE, GOLDS = 500, 20_000


class Survey(NamedTuple):
    source: str
    """For errors."""
    size: int
    sample: list[Example]
    """At most SAMPLE examples from all over the split, the first among them."""
    golds: list[Example]
    """The first example of each distinct answer, the empty one included; at most GOLDS beside that one."""


class Surveys(dict[Path, Survey]):
    """By the data stage's folder. A stage that has not run yet is read from its source."""

    def __init__(self, plan: Plan) -> None:
        self._stages: dict[Path, Any] = plan.data
        self._examples: dict[Path, list[Example]] = {}

    def __missing__(self, folder: Path) -> Survey:
        examples = self._read(folder)
        golds = list({example.answer: example for example in reversed(examples)}.values())[::-1]
        sample = examples[:: -(-len(examples) // SAMPLE)]
        return self.setdefault(folder, Survey(source_name(self._stages[folder]), len(examples), sample, golds))

    def _read(self, folder: Path) -> list[Example]:
        stage = self._stages[folder]
        if folder in self._examples:
            return self._examples[folder]
        if stage.receipt():
            require_intact(folder)
            return self._examples.setdefault(folder, read_examples(folder))
        held_out = [example for other in stage.inputs.values() for example in self._read(other)]
        return self._examples.setdefault(folder, freeze(stage, held_out).examples)
