"""Reads a task's splits for building.py, because stages are keyed by the examples and not by the files' bytes.

A source that is slow to read is read once: what was found is noted under the digest of its bytes.
"""

import json
import sys
import time
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pydantic_core

from tuneproof.data.description import cautions
from tuneproof.data.formats.hub import folder_content
from tuneproof.data.hashing import example_hash, examples_digest, joined, row_hash
from tuneproof.data.header import Header
from tuneproof.data.layout import ColumnLayout
from tuneproof.data.mixture import Mixture
from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.data.references import taught_replies
from tuneproof.data.rows.cells import as_text, cell
from tuneproof.data.splits.drawing import hold_out, sample, sample_prompts
from tuneproof.data.splits.index import Index, text_hash
from tuneproof.data.splits.leaks import Held, Leak, find_leaks
from tuneproof.data.splits.words import Vocabulary
from tuneproof.errors import InputError
from tuneproof.stages.code_lock import source_digest
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.job import Outline, spans_of
from tuneproof.stages.recipes import Selection
from tuneproof.stages.scores import Overlap
from tuneproof.storage import digest, file_digest

SAMPLE, GOLDS = 500, 20_000
SLOW_SECONDS = 0.5
LEAST_LEFT = 0.2
"""A split is refused if less than this share of its rows is left once the leaks are removed."""


def outlines(splits: Mapping[str, SplitSource]) -> list[Outline]:
    """Return the outline of each split. A split comes after those that it names as `earlier`."""
    note = _note_for(splits)
    if noted := read_note(note):
        return list(map(Outline.model_validate, noted))
    started = time.monotonic()
    found = list(_read(splits))
    # A file that was edited meanwhile must not be noted under its old digest.
    if time.monotonic() - started >= SLOW_SECONDS and note == _note_for(splits):
        write_note(note, json.dumps([outline.plain() for outline in found]))
    return found


def _note_for(splits: Mapping[str, SplitSource]) -> Path:
    paths = dict.fromkeys(path for split in splits.values() for path in split.files.values())
    contents = {path: folder_content(path) if path.is_dir() else file_digest(path) for path in paths}
    readers = [source_digest(__name__), pydantic_core.__version__, sys.version]
    read = [
        [name, split.selection.plain(), split.earlier, [contents[path] for path in split.files.values()]]
        for name, split in splits.items()
    ]
    return note_path(readers, read)


def _read(splits: Mapping[str, SplitSource]) -> Iterator[Outline]:
    vocabulary = Vocabulary()
    sources: dict[str, _HashedSource] = {}
    chosen: dict[str, tuple[_HashedSource, list[int]]] = {}
    for name, split in splits.items():
        if split.reading_key not in sources:
            sources[split.reading_key] = _HashedSource(split, vocabulary)
        source = sources[split.reading_key]
        earlier = [_Earlier(splits[other], *chosen[other]) for other in split.earlier.values()]
        rows, leaks = _remaining(split, source, earlier)
        chosen[name] = source, _drawn(split.selection, source.index, rows)
        yield _outline(split, *chosen[name], leaks, earlier)


class _HashedSource:
    """Checks every row of a source in one pass, and keeps only its hashes, its place and its `Index`."""

    def __init__(self, split: SplitSource, vocabulary: Vocabulary) -> None:
        self.examples: list[bytes] = []
        self.rows: list[bytes] = []
        self.places: list[str] = []
        self.replies = array("I")
        self.lists_references = False
        selection, layout = split.selection, split.layout()
        layouts = layout.layouts if isinstance(layout, Mixture) else [layout]
        self.index = Index(vocabulary, selection.columns.system is not None, selection.near_duplicates == "remove")
        group_columns = _group_columns(split, layouts)
        for example in layout.examples():
            self.lists_references = self.lists_references or layout.lists_references(example.row)
            self.rows.append(row_hash(example, split.path))
            self.examples.append(example_hash(example, self.rows[-1]))
            self.places.append(example.place)
            self.replies.append(len(taught_replies(example)))
            self.index.add(example, "".join([as_text(cell(example.row, column)) for column in group_columns]))
        self.index.close()
        self.cautions = tuple(map(cautions, layouts))


def _group_columns(split: SplitSource, layouts: Sequence[ColumnLayout]) -> list[str]:
    """Return each spelling of the `group` column. A run's own sources may come from elsewhere, and lack it."""
    if (group := split.selection.group) is None:
        return []
    headers = [Header(layout.table, layout.source) for layout in layouts]
    if split.label.run:
        headers = [header for header in headers if header.all_of([group])]
    return list(dict.fromkeys(header.find("group", group) for header in headers))


class _Earlier(NamedTuple):
    split: SplitSource
    source: _HashedSource
    rows: list[int]


def _remaining(split: SplitSource, source: _HashedSource, earlier: list[_Earlier]) -> tuple[list[int], dict[int, Leak]]:
    """Return the rows that the earlier splits leave, and the leaks that were found among the others."""
    # A row that was held out of this very file did not leak into it.
    drawn = {other.source.examples[row] for other in earlier if other.split.selection.held_out for row in other.rows}
    offered = [row for row, example in enumerate(source.examples) if example not in drawn]
    held = [
        Held(other.source.index, other.rows, other.source.rows, other.split.label.task == split.label.task)
        for other in earlier
    ]
    leaks = find_leaks(source.index, offered, source.rows, held) if held else {}
    keeps_repeats = split.selection.near_duplicates == "keep"
    rows = [row for row in offered if row not in leaks or (keeps_repeats and leaks[row].why == "repeats")]
    if not rows or len(rows) < LEAST_LEFT * len(offered):
        raise _too_little_left(split, source, len(rows), leaks, earlier)
    return rows, leaks


def _too_little_left(
    split: SplitSource, source: _HashedSource, left: int, leaks: dict[int, Leak], earlier: list[_Earlier]
) -> InputError:
    splits = " or ".join(split.earlier)
    remedy = "Give each split its own items, or leave `test` out and set a small `test_size`."
    if not leaks:
        left_for = f"none is left for {split.label.split}"
        return InputError(f"{split.name}: every prompt is in the {splits} split too, so {left_for}. {remedy}")
    row, leak = next(iter(leaks.items()))
    other = earlier[leak.split]
    if any(leak.why == "repeats" for leak in leaks.values()):
        remedy += (
            " If rows belong together, as those of one ticket do, name the column that says so with `group`."
            ' Only to reproduce a published split, set `near_duplicates = "keep"`.'
        )
    return InputError(
        f"{split.name}: {len(leaks):,} rows repeat an item of the {splits} split, as {source.places[row]} does "
        f"{other.source.places[leak.held_row]} of {other.split.name}. A model could answer those from memory, and "
        f"without them {f'only {left:,} rows are' if left else 'none is'} left for {split.label.split}. {remedy}"
    )


def _drawn(selection: Selection, index: Index, rows: list[int]) -> list[int]:
    if selection.held_out:
        rows = hold_out(index, rows, selection.held_out_size, selection.split_seed)
    if not selection.limit:
        return rows
    if selection.limits_prompts:
        return sample_prompts(index, rows, selection.limit, selection.split_seed)
    # What a limit leaves of the held-out rows goes to training, so their answers must have no say in the draw.
    return sample(index, rows, selection.limit, selection.split_seed, by_prompt=selection.held_out)


def _outline(
    split: SplitSource, source: _HashedSource, rows: list[int], leaks: dict[int, Leak], earlier: list[_Earlier]
) -> Outline:
    index, examples = source.index, [source.examples[row] for row in rows]
    copies = {} if split.label.split == "train" else _copies(index, rows)
    repeats = {row: leak for row, leak in sorted(leaks.items()) if leak.why == "repeats"}
    counts = Counter[str](leak.why for leak in leaks.values())
    if split.selection.near_duplicates == "keep":
        kept = [repeats[row] for row in rows if row in repeats]
        counts["near"] = len({earlier[leak.split].source.index.items[leak.held_row] for leak in kept})
        del counts["repeats"]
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
        overlap=Overlap(**{"exact": 0, "normalised": 0, "near": 0} | counts) if earlier else None,
        repeats=[
            (row, list(split.earlier)[leak.split], bisect_left(earlier[leak.split].rows, leak.held_row))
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
