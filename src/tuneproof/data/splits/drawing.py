"""Holds out and samples rows by their content, so that their order in the source has no say."""

import hashlib
import heapq
from bisect import bisect_left
from collections import defaultdict

from tuneproof.data.splits.index import Index

USUAL_TEST_SIZE, TEST_SHARE = 200, 5
MOST_COPIES, LARGEST_FRACTION = 0.05, 0.4


def usual_test_size(items: int) -> int:
    """Return a fifth of the items, and at most 200."""
    return min(USUAL_TEST_SIZE, max(1, items // TEST_SHARE))


def hold_out(index: Index, rows: list[int], size: int | None, seed: int) -> list[int]:
    """Return the rows of whole groups that have `size` items, or just over."""
    size = size or usual_test_size(len({index.items[row] for row in rows}))
    groups: dict[str, list[int]] = defaultdict(list)
    for row in rows:
        groups[index.groups[row]].append(index.items[row])
    held_groups: set[str] = set()
    held_items: set[int] = set()
    for group in sorted(groups, key=lambda group: _draw(f"{seed} {group}") if seed else group):
        if len(held_items) >= size:
            break
        if len(held_items) + len(set(groups[group])) <= 2 * size:  # One large customer must not become the test set.
            held_groups.add(group)
            held_items.update(groups[group])
    held_groups = held_groups or {min(groups, key=lambda group: (len(groups[group]), group))}
    return [row for row in rows if index.groups[row] in held_groups]


def places(index: Index, split: str, seed: int) -> list[float]:
    """Return each row's place between 0 and 1. A held-out split of a fraction has the rows whose place is below it.

    Validation counts from the other end, so the two splits never meet, and the size of one has no say in the other.
    """
    drawn = (int(_draw(f"{seed} {index.anchor(row)}")[:12], 16) / 16**12 for row in range(len(index.keys)))
    return [1 - place if split == "validation" else place for place in drawn]


def fitting_fraction(index: Index, split: str, size: int) -> float | None:
    """Return a fraction of two digits that holds out about `size` of these very items, for `tuneproof init`.

    There is none if a few large groups make the draw too coarse, or if many prompts are numbered copies: a fraction
    parts those, and training then loses the copies of each held-out one.
    """
    items = len(set(index.items))
    if items < (1 - MOST_COPIES) * len(set(index.keys)):
        return None
    drawn = enumerate(places(index, split, seed=0))
    scored = sorted({index.items[row]: place for row, place in drawn if row not in index.echoes}.values())
    share = size / items
    fractions = {float(f"{min(share * percent / 100, LARGEST_FRACTION):.2g}") for percent in range(50, 201)}
    misses = {fraction: abs(bisect_left(scored, fraction) - size) for fraction in sorted(fractions)}
    best = min(misses, key=lambda fraction: (max(misses[fraction], size // 10), abs(fraction - share)))
    return best if misses[best] <= size / 2 else None


def sample(index: Index, rows: list[int], size: int, seed: int, by_prompt: bool = False) -> list[int]:
    """Return `size` of the rows, in their own order. A larger sample holds the smaller.

    If it is drawn `by_prompt`, an answer only decides among the rows of one prompt.
    """

    def order(row: int) -> tuple[str, str, int]:
        key = index.content_keys[row]
        prompt = _draw(f"{seed} {key} limit") if by_prompt else ""
        return prompt, _draw(f"{seed} {key} {index.answers[row]}"), index.prompts[row]

    return sorted(heapq.nsmallest(size, rows, key=order))


def sample_prompts(index: Index, rows: list[int], size: int, seed: int) -> list[int]:
    """Return all rows of `size` prompts, in their own order. A larger sample holds the smaller."""
    names = {index.keys[row]: index.content_keys[row] for row in sorted(rows, key=index.content_keys.__getitem__)}
    kept = set(heapq.nsmallest(size, names, key=lambda key: (_draw(f"{seed} {names[key]} limit"), key)))
    return [row for row in rows if index.keys[row] in kept]


def _draw(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
