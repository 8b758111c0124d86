"""Reads a task's splits for building.py, because stages are keyed by the examples and not by the files' bytes.

A source that is slow to read is read once: what was found is noted under the digest of its bytes.
"""

import gc
import json
import sys
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import pydantic_core

from tuneproof.data.formats.hub import folder_content
from tuneproof.data.hashing import examples_digest, joined
from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.data.splits.index import Index, text_hash
from tuneproof.planning.resolve.own_source import package_digest
from tuneproof.planning.resolve.splitting import Chosen, choose_rows
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.outline import Outline, spans_of
from tuneproof.stages.recipes import HELD_OUT
from tuneproof.stages.scores import Overlap
from tuneproof.storage import digest, file_digest

SAMPLE, GOLDS = 500, 20_000
SLOW_SECONDS = 0.5


def outlines(splits: Mapping[str, SplitSource]) -> list[Outline]:
    """Return the outline of each split."""
    note = _note_for(splits)
    if noted := read_note(note):
        return list(map(Outline.model_validate, noted))
    started = time.monotonic()
    gc.disable()  # Rows make no cycles, and looking for some among their hashes takes a tenth of the time.
    try:
        found = list(map(_outline, choose_rows(splits)))
    finally:
        gc.enable()
    # A file that was edited meanwhile must not be noted under its old digest.
    if time.monotonic() - started >= SLOW_SECONDS and note == _note_for(splits):
        write_note(note, json.dumps([outline.plain() for outline in found]))
    return found


def _note_for(splits: Mapping[str, SplitSource]) -> Path:
    paths = dict.fromkeys(path for split in splits.values() for path in split.files.values())
    contents = {path: folder_content(path) if path.is_dir() else file_digest(path) for path in paths}
    readers = [package_digest(), pydantic_core.__version__, sys.version]
    read = [
        [name, split.selection.plain(), split.earlier, [contents[path] for path in split.files.values()]]
        for name, split in splits.items()
    ]
    return note_path(readers, read)


def _outline(chosen: Chosen) -> Outline:
    split, source, rows, leaks, earlier, echoes, _ = chosen
    index, examples = source.index, [source.examples[row] for row in rows]
    copies = _copies(index, rows) if split.label.split in HELD_OUT else {}
    repeats = {row: leak for row, leak in sorted(leaks.items()) if leak.why == "repeats"}
    counts = Counter[str](leak.why for leak in leaks.values())
    counts["echoes"] = echoes or sum(other.echoes for other in earlier if split.label.split == "train")
    if split.selection.near_duplicates == "keep":
        kept = [repeats[row] for row in rows if row in repeats]
        counts["near"] = len({earlier[leak.split].source.index.items[leak.held_row] for leak in kept})
        del counts["repeats"]
    roles = list(split.earlier)
    shown, golds = _rows_to_show(rows, (index.answers[row] for row in rows))
    return Outline(
        examples=examples_digest(examples, copies),
        rows=joined(source.rows[row] for row in rows),
        prompts=joined(index.prompts[row].to_bytes(8) for row in rows),
        # Alone, the digest of one or two removed rows could confirm a guess of them.
        removed=joined([*examples, *(source.examples[row] for row in repeats)]),
        places=digest([source.places[row] for row in rows]),
        spans=spans_of(rows),
        copies=copies,
        overlap=Overlap(**{"exact": 0, "normalised": 0, "near": 0} | counts) if earlier or echoes else None,
        repeats=[
            (row, roles[leak.split], bisect_left(earlier[leak.split].rows, leak.held_row))
            for row, leak in repeats.items()
        ],
        size=len(rows),
        sample=shown,
        golds=golds,
        distinct=len({index.prompts[row] for row in rows}),
        replies=sum(source.replies[row] for row in rows),
        lists_references=source.lists_references,
        has_items_in_system_messages=index.has_items_in_system_messages(rows),
        cautions=source.cautions,
    )


def _copies(index: Index, rows: list[int]) -> dict[int, str]:
    """Map each row whose item is spelt in several ways to the id under which they all count."""
    spellings = Counter(item for item, _ in {(index.items[row], index.prompts[row]) for row in rows})
    return {row: f"{index.items[row]:016x}" for row in rows if spellings[index.items[row]] > 1}


def _rows_to_show(rows: list[int], answers: Iterable[int]) -> tuple[list[int], list[int]]:
    """Return the rows of a survey's sample, and those of its golds."""
    firsts: dict[int, int] = {}
    empty = text_hash("")
    for row, answer in zip(rows, answers, strict=True):
        if answer not in firsts and (answer == empty or len(firsts) - (empty in firsts) < GOLDS):
            firsts[answer] = row
    return rows[:: -(-len(rows) // SAMPLE)], list(firsts.values())
