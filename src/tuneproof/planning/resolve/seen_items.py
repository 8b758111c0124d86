"""Finds the held-out items that an earlier training's data gives away, for importing.py.

The rules are those by which a split loses rows, in data/splits/. But that training is over, so the items must go.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from tuneproof.data.cells import template_fields
from tuneproof.data.example import Example, read_examples
from tuneproof.data.hashing import row_hash
from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.data.splits.index import Index
from tuneproof.data.splits.leaks import Held, find_leaks
from tuneproof.data.splits.rewording import Prompts, reworded
from tuneproof.data.splits.words import Vocabulary
from tuneproof.planning.resolve.own_source import package_digest
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.receipts import RECIPE
from tuneproof.stages.stage import DataStage
from tuneproof.storage import read_object
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter, field_text

NOTED_FROM = 10_000_000
"""The search of so many bytes of examples takes seconds, so its result is noted."""


def held_out_examples(split: DataStage) -> Iterator[Example]:
    """Yield a split's examples with their ids, whether or not its stage has run yet."""
    rows = list(split.outline.positions())
    for row, example in zip(rows, SplitSource.of(split).layout(decodes=False).examples(set(rows)), strict=False):
        yield example.replace(counts_as=split.outline.copies.get(row))


def seen_items(split: DataStage, trained_on: Sequence[Path], group: str | None) -> list[str]:
    """Return the sorted ids of the split's items that these data stages repeat, or share a `group` with."""
    note = note_path(package_digest(), split.recipe.fingerprint, [stage.name for stage in trained_on], group)
    if (noted := read_note(note)) is not None:
        return noted
    examples, vocabulary = list(held_out_examples(split)), Vocabulary()
    is_strict = split.recipe.near_duplicates == "remove"

    def indexed(rows: Iterable[Example], columns: dict[str, Any]) -> tuple[Index, list[bytes]]:
        index = Index(vocabulary, columns.get("system") is not None, is_strict, columns.get("is_unlabelled", False))
        hashes = []
        for example in rows:
            index.add(example, (field_text(example, group) or "") if group else "")
            hashes.append(row_hash(example, None))
        index.close()
        return index, hashes

    today = split.recipe.columns
    held = cache(lambda template: indexed((_worded(each, template) for each in examples), today.plain()))
    seen: set[int] = set()
    for stage in trained_on:
        columns = read_object(stage / RECIPE)["columns"]
        trained = indexed(read_examples(stage), columns)
        for template in [None, *_earlier_wordings(columns.get("template"), today.template)]:
            seen |= _given_away(*held(template), *trained, is_strict)
        seen |= reworded(Prompts(lambda: examples, today.plain()), Prompts(partial(read_examples, stage), columns))
    ids = sorted({examples[row].id for row in seen})
    if sum(file.stat().st_size for stage in trained_on for file in stage.glob("*.jsonl")) >= NOTED_FROM:
        write_note(note, json.dumps(ids))
    return ids


def _earlier_wordings(then: str | None, now: str | None) -> list[str]:
    """Return the templates that may give today's items the prompts that they had in the training.

    A row's fields do not find it once its label is corrected, or the file has another column.
    """
    if then == now:
        return []
    return [then] if then else [f"{{{field}}}" for field in template_fields(now or "")]


def _worded(example: Example, template: str | None) -> Example:
    if not template or any(field_text(example, field) is None for field in template_fields(template)):
        return example
    return example.replace(messages=tuple(Prompter(PromptRecipe(template=template)).messages(example)))


def _given_away(
    held: Index, held_hashes: list[bytes], trained: Index, hashes: list[bytes], is_strict: bool
) -> set[int]:
    """Take held-out rows away until training would lose none of its own. A leak names only one of those it repeats."""
    rest = list(range(len(held_hashes)))
    while rest:
        leaks = find_leaks(trained, range(len(hashes)), hashes, [Held(held, rest, held_hashes, shares_groups=True)])
        counted = [leak for leak in leaks.values() if is_strict or leak.why != "repeats"]
        if not counted:
            break
        items = {held.items[leak.held_row] for leak in counted}
        groups = {held.named_groups[leak.held_row] for leak in counted if leak.why == "grouped"}
        rest = [row for row in rest if held.items[row] not in items and held.named_groups[row] not in groups]
    return set(range(len(held_hashes))).difference(rest)
