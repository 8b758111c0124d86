"""Surveys each split for planning's checks and estimates, whether or not its data stage has run yet."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tuneproof.data.example import read_examples
from tuneproof.data.layout import ColumnLayout
from tuneproof.data.splits import Index, answer_hash
from tuneproof.data.survey import Survey
from tuneproof.planning.plan import Plan
from tuneproof.stages.freezing import layout_of, select, source_name
from tuneproof.stages.receipts import require_intact

SAMPLE, GOLDS = 500, 20_000


class Surveys(dict[Path, Survey]):
    """This maps a data stage's folder to its survey. A stage that has not run yet is read from its source.

    However many splits share a source, one pass checks and indexes its rows, and another picks out the few to show.
    """

    def __init__(self, plan: Plan) -> None:
        self._stages: dict[Path, Any] = plan.data
        self._sources: dict[str, tuple[ColumnLayout, Index]] = {}
        self._rows: dict[Path, list[int]] = {}

    def __missing__(self, folder: Path) -> Survey:
        stage = self._stages[folder]
        if stage.receipt():
            require_intact(folder)
            stored = read_examples(folder)
            parts = _rows_to_show(range(len(stored)), (answer_hash(example.answer) for example in stored))
            sample, golds = ([stored[row] for row in part] for part in parts)
            self[folder] = Survey(source_name(stage), len(stored), sample, golds)
            return self[folder]
        layout, index = self._source(stage)
        shown = {}
        for other in self._stages.values():
            if _reading_key(other) == _reading_key(stage) and (other is stage or not other.receipt()):
                rows = self._select(other)
                shown[other.folder] = _rows_to_show(rows, (index.answers[row] for row in rows))
        wanted = {row for parts in shown.values() for part in parts for row in part}
        examples = dict(zip(sorted(wanted), layout.examples(wanted), strict=False))
        for split, parts in shown.items():
            sample, golds = ([examples[row] for row in part] for part in parts)
            self[split] = Survey(layout.source, len(self._rows[split]), sample, golds)
        return self[folder]

    def _source(self, stage: Any) -> tuple[ColumnLayout, Index]:
        if (reading := _reading_key(stage)) not in self._sources:
            layout = layout_of(stage)
            self._sources[reading] = layout, Index.of(layout.entries())
        return self._sources[reading]

    def _select(self, stage: Any) -> list[int]:
        if stage.folder not in self._rows:
            taken = {key for folder in stage.inputs.values() for key in self._keys(self._stages[folder])}
            self._rows[stage.folder] = select(stage, self._source(stage)[1], taken)
        return self._rows[stage.folder]

    def _keys(self, stage: Any) -> list[str]:
        if stage.receipt():
            require_intact(stage.folder)
            return [example.content_key for example in read_examples(stage.folder)]
        keys = self._source(stage)[1].keys
        return [keys[row] for row in self._select(stage)]


def _reading_key(stage: Any) -> str:
    """Return a key that stages share if they make the same examples of the same rows."""
    return source_name(stage) + stage.recipe.model_dump_json(include={"source", "columns"})


def _rows_to_show(rows: Sequence[int], answers: Iterable[int]) -> tuple[Sequence[int], Sequence[int]]:
    """Return the rows of a survey's sample, and those of its golds."""
    firsts: dict[int, int] = {}
    empty = answer_hash("")
    for row, answer in zip(rows, answers, strict=True):
        if answer not in firsts and (answer == empty or len(firsts) - (empty in firsts) < GOLDS):
            firsts[answer] = row
    return rows[:: -(-len(rows) // SAMPLE)], list(firsts.values())
