"""Counts the scored items that came and went since a pipeline's last run, for `tuneproof plan`.

Records cannot tell one item from another across test sets, so this reads the data stage that the last run scored.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tuneproof.data.example import Example, read_examples
from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan
from tuneproof.planning.resolve.seen_items import held_out_examples
from tuneproof.records.files import RecordStore, read_manifest
from tuneproof.stages.receipts import altered
from tuneproof.stages.stage import DataStage
from tuneproof.stages.store import Store
from tuneproof.storage import Frozen


class Turnover(Frozen):
    items: int
    """The number of items today."""
    came: int
    went: int
    new_golds: int
    """The number of items that stayed, and have another gold."""


def turnovers(plan: Plan) -> dict[Path, Turnover]:
    """Return the turnover of each task's scored split, by its data stage, if that is not the one of the last run."""
    earlier = _last_scored(plan)
    return {
        stage.folder: _turnover(before, stage)
        for stage in plan.data.values()
        if stage.label.split == plan.split
        and (before := earlier.get(stage.label.task)) not in (None, stage.folder)
        and not altered(before)
    }


def _last_scored(plan: Plan) -> dict[str, Path]:
    """Return the data stage on which the last run scored each task, where that is on this machine."""
    folder = plan.results / plan.name
    records, store, scored = RecordStore(folder), Store(plan.results), {}
    try:
        manifest = read_manifest(folder)
        for entry in manifest.entries if manifest.split == plan.split else ():
            if entry.role != "candidate" and not entry.label.trained_on and entry.label.task not in scored:
                file = records.find(entry.prove, entry.eval, entry.record)
                if file and file.record and (stage := store.find(file.record.fingerprint("eval_data"))):
                    scored[entry.label.task] = stage
    except (InputError, OSError):  # The pipeline has not run, or `verify` will say what is damaged.
        return {}
    return scored


def _turnover(earlier: Path, stage: DataStage) -> Turnover:
    outline = stage.outline
    items, golds = _items(held_out_examples(stage), outline.has_items_in_system_messages)
    old_items, old_golds = _items(read_examples(earlier), outline.has_items_in_system_messages)
    return Turnover(
        items=len(items),
        came=sum(old_golds.keys().isdisjoint(prompts) for prompts in items),
        went=sum(golds.keys().isdisjoint(prompts) for prompts in old_items),
        new_golds=sum(any(old_golds.get(each, golds[each]) != golds[each] for each in prompts) for prompts in items),
    )


def _items(examples: Iterable[Example], with_system: bool) -> tuple[list[set[str]], dict[str, set[str]]]:
    """Return the prompts of each item, and the golds of each prompt. A new instruction makes no new item."""
    items: dict[str, set[str]] = defaultdict(set)
    golds: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        prompt = example.prompt_id if with_system else example.content_key
        items[example.id].add(prompt)
        golds[prompt].update(example.references)
    return list(items.values()), dict(golds)
