"""Finds the texts that are most like another, for the shots of a run with `shots_by = "similarity"`.

The measure is the cosine of scikit-learn's `TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)`. It is written out
with scipy, because the workers' images and environments have no scikit-learn.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from itertools import count, pairwise

import numpy as np
from scipy.sparse import csr_array

from tuneproof.tasks.graders.notation import caseless, with_spaces

WORD = re.compile(r"[^\s!-/:-@\[-`{-~]+|\S")
"""ASCII's marks are words of their own. Python's `\\w` would cut a word of Hindi at each vowel sign."""


def terms(text: str) -> list[str]:
    """Return the text's words and pairs of words. In a script without spaces, each character is a word."""
    words = WORD.findall(text.lower() if text.isascii() else with_spaces(caseless(text)))
    return [*words, *map(" ".join, pairwise(words))]


class NearestTexts:
    def __init__(self, texts: Iterable[str]) -> None:
        self._numbers: dict[str, int] = defaultdict(count().__next__)
        found, ends = array("i"), array("q", [0])
        for text in texts:
            found.extend(map(self._numbers.__getitem__, terms(text)))
            ends.append(len(found))
        weights = csr_array((np.ones(len(found)), found, ends), shape=(len(ends) - 1, len(self._numbers)))
        weights.sum_duplicates()
        self._rarity = 1 + np.log(len(ends) / (1 + np.bincount(weights.indices, minlength=len(self._numbers))))
        weights.data = (1 + np.log(weights.data)) * self._rarity[weights.indices]
        weights.data /= np.repeat(np.sqrt(weights.power(2).sum(axis=1)), np.diff(weights.indptr))
        self._by_term = weights.T.tocsr()
        # A file may be sorted by its answers, so its order must not break the ties.
        self._lots = np.random.RandomState(0).permutation(len(ends) - 1)

    def nearest(self, text: str, most: int) -> list[int]:
        """Return the indices of the `most` nearest texts, the nearest first."""
        known = np.array([self._numbers[term] for term in terms(text) if term in self._numbers], int)
        numbers, counts = np.unique(known, return_counts=True)
        weights = (1 + np.log(counts)) * self._rarity[numbers]
        distances = -np.round(weights @ self._by_term[numbers], 9)  # Rounding must not break them either.
        last = min(most, len(distances)) - 1
        close = np.flatnonzero(distances <= np.partition(distances, last)[last])
        return close[np.lexsort((self._lots[close], distances[close]))[:most]].tolist()
