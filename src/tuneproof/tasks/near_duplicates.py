"""Finds held-out prompts that nearly equal a training prompt."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

SIMILARITY = 0.8
PRODUCTS_AT_ONCE = 20_000_000


def near_duplicates(held_out: Sequence[str], training: Sequence[str]) -> dict[int, int]:
    """For each held-out text that has one, the index of its nearest training text.

    Nearness is the cosine of their words and word pairs, weighted by rarity, so that a shared template does not count.
    """
    terms: dict[str, int] = {}
    rows = [[terms.setdefault(term, len(terms)) for term in _terms(text)] for text in (*held_out, *training)]
    columns = np.fromiter((column for row in rows for column in row), np.int64)
    rarity = np.log((len(rows) + 1) / np.bincount(columns, minlength=len(terms)).clip(1))
    vectors = sparse.csr_array((rarity[columns], columns, np.cumsum([0, *map(len, rows)])), (len(rows), len(terms) + 1))
    vectors = sparse.diags_array(1 / np.sqrt(vectors.power(2).sum(axis=1)).clip(1e-12)) @ vectors
    held = vectors[: len(held_out)].T.tocsr()
    best, nearest = np.zeros(len(held_out)), np.zeros(len(held_out), int)
    step = max(1, PRODUCTS_AT_ONCE // len(held_out))
    for start in range(0, len(training), step):
        similarity = (vectors[len(held_out) + start : len(held_out) + start + step] @ held).toarray()
        is_better = similarity.max(axis=0) > best
        best[is_better], nearest[is_better] = (
            similarity.max(axis=0)[is_better],
            start + similarity.argmax(axis=0)[is_better],
        )
    return {int(index): int(nearest[index]) for index in np.flatnonzero(best >= SIMILARITY)}


def _terms(text: str) -> list[str]:
    # Scripts without spaces are cut into characters.
    words = re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", unicodedata.normalize("NFKC", text).casefold())
    return list(dict.fromkeys([*words, *map(" ".join, pairwise(words))]))
