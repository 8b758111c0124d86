"""Sets a pipeline's scores beside those that were recorded elsewhere, as a fresh clone's are.

`workflow/finish.py` prints the result as the last lines of a run.
"""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from tuneproof.records.files import RECORDS, Record, RecordStore, read_manifest, read_record
from tuneproof.stages.receipts import PREFIX, Label, read_receipt
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.store import Store

MOST_LISTED = 20


class Repeat(NamedTuple):
    """A score that was measured here, and the one that was recorded before for the same run."""

    label: Label
    here: Scores
    before: Scores
    is_same_recipe: bool

    @property
    def is_reproduced(self) -> bool:
        return (self.here.items, self.here.classified) == (self.before.items, self.before.classified)


def repeats_in(folder: Path, scored: Container[Path] | None = None) -> list[Repeat]:
    """Return each score that this machine has published in a pipeline's folder, if another evaluation had one before.

    The earlier record is of the same recipe. Failing that, it is the run's latest whose evaluation is not on this
    machine: another device or version of a library makes another recipe of an unchanged pipeline file.
    `scored` narrows the result to these stages.
    """
    entries, store = read_manifest(folder).entries, Store(folder.parent)
    published = {entry.record for entry in entries}
    of_recipe: dict[str, Record] = {}
    of_run: dict[Label, Record] = {}
    for path in RecordStore(folder).paths:
        if path.name in published or not (record := read_record(path)) or not record.scores:
            continue
        stage = store.find(path.name)
        if not stage:
            of_run[record.label] = max(record, of_run.get(record.label, record), key=lambda each: each.date or "")
        # One evaluation gets a second record if its run is renamed, or if its data stage's recipe changes.
        elif (receipt := read_receipt(stage)) and receipt.cost != record.cost["eval"]:
            of_recipe[path.name[:PREFIX]] = record
    repeats = []
    for entry in entries if of_recipe or of_run else ():
        stage = store.find(entry.eval)
        if not (entry.record and stage and (scored is None or stage in scored)):
            continue
        same_recipe, record = of_recipe.get(entry.eval[:PREFIX]), read_record(folder / RECORDS / entry.record)
        before = record and (same_recipe or of_run.get(record.label))
        if record and record.scores and before and before.scores and _metric(record) == _metric(before):
            here = Scores.read(stage / SCORES) if before.format == 1 else record.scores
            repeats.append(Repeat(record.label, here, before.scores, is_same_recipe=same_recipe is not None))
    return repeats


def _metric(record: Record) -> str | None:
    return record.recipes["eval"].get("metric")


def describe(repeats: list[Repeat]) -> str:
    """Return a line for each score that differs, and then the count of those that were reproduced."""
    differing = [repeat for repeat in repeats if not repeat.is_reproduced]
    lines = [_difference(repeat) for repeat in differing[:MOST_LISTED]]
    if other_recipes := sum(not repeat.is_same_recipe for repeat in repeats):
        lines.append(
            f"The recipe differs for {other_recipes} of the earlier scores, as it does after an edit, on another kind "
            "of device, in a container, or with another version of a library."
        )
    lines.append(f"Reproduced {len(repeats) - len(differing)} of the {len(repeats)} scores that were recorded before.")
    return "\n".join(lines)


def _difference(repeat: Repeat) -> str:
    here, before = repeat.here.items, repeat.before.items
    changed = sum(score != before.get(item) for item, score in here.items())
    detail = f"{changed} of {len(here)} items differ" if here.keys() == before.keys() else "the test data differs"
    if here == before:
        detail = "some wrong replies give another class"
    return f"{repeat.label} scores {repeat.here.score:.1%} here and scored {repeat.before.score:.1%} before: {detail}."
