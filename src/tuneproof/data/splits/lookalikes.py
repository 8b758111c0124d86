"""Finds the passages that look like a held-out one, whatever their answers, for repeats.py.

Two passages are compared by their terms: their words, and pairs of neighbouring words. A term weighs more the rarer
it is, so that a template counts for nothing. Only those that share some of a held-out passage's rarest terms, its
probes, are compared with it, which keeps the time near linear.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tuneproof.data.splits.neighbours import Neighbours
from tuneproof.data.splits.passages import Kind, Passages, distinct
from tuneproof.data.splits.words import WORD_BITS

COMMON, RARE = 0.5, 0.01
"""A word that stands in the first share of the prompts weighs nothing, and one in the second weighs the most."""
RARE_WORD = float(np.log(COMMON / RARE))
SUBSTANTIAL = 5 * RARE_WORD
"""Text that weighs less than this, such as "please refund me", may be said by many who never met."""
NEAR, CONTAINED = 0.75, 0.9
"""Substantial passages look alike if they share the first part of both, or the second part of either."""
SAME = 0.95
"""Shorter ones must have this much in common, or be quoted whole."""
PROBES, PROBE_ROWS = 6, 5
"""The search looks for a held-out passage's rarest terms, and for all that so few rows should have by chance."""
SIEVE = 1_000_003
"""By their remainder of this prime, most terms are seen to be no probes without a search."""
PAIRS_AT_ONCE = 20_000


class Side(NamedTuple):
    """Some rows of a source."""

    passages: Passages
    rows: Sequence[int]


class Lookalike(NamedTuple):
    passage: int
    weight: float
    """The weight of what it shares with a held-out passage."""
    gap: float
    """The share of the two passages' weight that only one of them has."""


def word_shares(sources: Sequence[Passages]) -> np.ndarray:
    """Return each word's share of the prompts: of them all, or of one source, whose own template may have it."""
    size = len(sources[0].vocabulary)
    counts = [np.pad(source.word_counts, (0, size - len(source.word_counts))) for source in sources]
    overall = np.sum(counts, axis=0) / sum(source.prompt_count for source in sources)
    # In a small source, an item's own words must not be taken for a template.
    own = [(count - 2) / source.prompt_count for count, source in zip(counts, sources, strict=True)]
    return np.max([overall, *(np.where(share > COMMON / 2, share, 0) for share in own)], axis=0)


def word_weights(shares: np.ndarray) -> np.ndarray:
    return np.log(COMMON / shares.clip(RARE, COMMON))


class _Terms(NamedTuple):
    """The distinct terms of a batch of passages. A term holds two words' ids, or one and a 0."""

    size: int
    terms: np.ndarray
    places: np.ndarray
    """The place in the batch of each term's passage."""

    def only(self, is_kept: np.ndarray) -> "_Terms":
        return _Terms(self.size, self.terms[is_kept], self.places[is_kept])


class Search:
    """An index of the held-out passages. Each has a place in `sides` and `passages`, which say where it came from."""

    def __init__(self, held: Sequence[Side], later: Passages) -> None:
        self._sources = [side.passages for side in held]
        shares = word_shares(list(dict.fromkeys([later, *self._sources])))
        self._later, self._word_weights = later, word_weights(shares)
        asked = [np.flatnonzero(np.isin(source.rows, rows) & (source.kinds != Kind.OTHER)) for source, rows in held]
        self.sides, self.passages = np.repeat(np.arange(len(held)), list(map(len, asked))), np.concatenate(asked)
        self._images = np.concatenate([source.images[own] for source, own in zip(self._sources, asked, strict=True)])

        batches = [
            self._terms(*batch)
            for source, own in zip(self._sources, asked, strict=True)
            for batch in source.batches(own)
        ]
        # No passage has the term 0. With it, the search for any term ends at some column.
        self._columns = distinct(np.concatenate([[0], *(batch.terms for batch in batches)]))
        self._column_weights = self._weights(self._columns)
        self._held = sparse.vstack(list(map(self._matrix, batches)), format="csr")
        self._held_weights = self._held @ self._column_weights

        first, second = self._columns >> WORD_BITS, self._columns % 2**WORD_BITS
        by_chance = later.prompt_count * shares[first] * np.where(second, shares[second], 1)
        self._use(_probes(self._held, by_chance, has_number=self._column_weights[:, 1] == 0))
        self._times_found = np.zeros(len(self._columns))
        self.neighbours = Neighbours(len(self.passages), later.prompt_count)

    def lookalikes(self, passages: np.ndarray) -> Iterator[tuple[int, Lookalike]]:
        """Yield each of these later passages that looks like a held-out one, after the place of that."""
        for batch, words, places in self._later.batches(passages):
            terms = self._terms(batch, words, places)
            rows, held = self._candidates(terms)
            terms = terms.only(np.isin(terms.places, rows))
            matrix = self._matrix(terms)
            weights = np.column_stack(
                [np.bincount(terms.places, part, terms.size) for part in self._weights(terms.terms).T]
            )
            for start in range(0, len(rows), PAIRS_AT_ONCE):
                ours, theirs = rows[start : start + PAIRS_AT_ONCE], held[start : start + PAIRS_AT_ONCE]
                shared = matrix[ours].multiply(self._held[theirs]) @ self._column_weights
                yield from self._compare(batch[ours], theirs, weights[ours], shared)

    def narrow(self, places: list[int]) -> None:
        """For these held-out passages, stop looking for the probes that have turned up often."""
        probes = self._probes.tocoo()
        keeps = (self._times_found[probes.row] <= PROBE_ROWS) | ~np.isin(probes.col, places)
        self._use(sparse.csr_array((probes.data[keeps], (probes.col[keeps], probes.row[keeps])), probes.shape[::-1]))

    def _use(self, probes: Any) -> None:
        self._probe_counts, self._probes = np.diff(probes.indptr), probes.T.tocsr()
        self._probes.data = np.where(self._probe_counts[self._probes.indices] == 1, np.float32(2), np.float32(1))
        self._may_be_probe = np.zeros(SIEVE, bool)
        self._may_be_probe[self._columns[probes.indices] % SIEVE] = True

    def _candidates(self, batch: _Terms) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs that have three probes in common. Long ones need more, and short ones fewer."""
        matrix = self._matrix(batch.only(self._may_be_probe[batch.terms % SIEVE]))
        np.add.at(self._times_found, matrix.indices, 1)
        term_counts = np.bincount(batch.places, minlength=batch.size)
        # Most pairs have one probe in common. Counting a lone term twice lets a single comparison drop those.
        matrix.data[np.repeat(term_counts == 1, np.diff(matrix.indptr))] = 2
        common = matrix @ self._probes
        found = np.flatnonzero(common.data >= 2)
        rows, held = np.searchsorted(common.indptr, found, side="right") - 1, common.indices[found]
        possible = np.minimum(term_counts[rows], self._probe_counts[held])
        is_close = common.data[found] >= np.maximum(possible / 10, np.where(possible >= PROBES, 3, 2))
        return rows[is_close], held[is_close]

    def _compare(
        self, passages: np.ndarray, held: np.ndarray, weights: np.ndarray, shared: np.ndarray
    ) -> Iterator[tuple[int, Lookalike]]:
        """Yield the pairs that look alike, given the weights of the later `passages` and of what each pair shares.

        Each test is made with the numbers, which are all that sums have, and without them, since ids differ.
        """
        held_weights = self._held_weights[held]
        has_its_images = self._later.images[passages] == self._images[held]
        pairs, total = shared[:, 2] * has_its_images, weights[:, 2] + held_weights[:, 2]
        self.neighbours.note(held, passages, pairs, total, shared[:, 1])
        weights, held_weights, shared = weights[:, :2], held_weights[:, :2], shared[:, :2]
        smaller, larger = np.minimum(weights, held_weights), np.maximum(weights, held_weights)
        is_near = (shared >= SUBSTANTIAL) & ((shared >= NEAR * larger) | (shared >= CONTAINED * smaller))
        has_a_rare_word = shared >= RARE_WORD - 1e-9
        is_alike = (is_near | (has_a_rare_word & (shared >= SAME * larger))).any(axis=1)
        for pair in np.flatnonzero(~is_alike & (has_a_rare_word & (shared >= SAME * held_weights))[:, 0]):
            quotation = self._sources[self.sides[held[pair]]].words(self.passages[held[pair]])
            is_alike[pair] = quotation.tobytes() in self._later.words(passages[pair]).tobytes()
        is_alike &= has_its_images
        gaps = (1 - 2 * shared[:, 0] / (weights + held_weights)[:, 0]).round(6)
        found = (values[is_alike].tolist() for values in (held, passages, shared[:, 0], gaps))
        for place, *lookalike in zip(*found, strict=True):
            yield place, Lookalike(*lookalike)

    def _terms(self, passages: np.ndarray, words: np.ndarray, places: np.ndarray) -> _Terms:
        has_weight = self._word_weights[words] > 0
        words, places = words[has_weight], places[has_weight]
        # With its place in a term's top bits, one sort finds the repeats within every passage.
        singles = (places << WORD_BITS | words) << WORD_BITS
        tagged = distinct(np.concatenate([singles, (singles[:-1] | words[1:])[places[:-1] == places[1:]]]))
        return _Terms(len(passages), tagged & (2 ** (2 * WORD_BITS) - 1), tagged >> 2 * WORD_BITS)

    def _weights(self, terms: np.ndarray) -> np.ndarray:
        """Return each term's weight, the same with 0 for numbers, and 1 if it is a pair without numbers.

        A pair weighs half of its commoner word.
        """
        first, second = terms >> WORD_BITS, terms & (2**WORD_BITS - 1)
        weights = self._word_weights[first]
        weights = np.where(second, np.minimum(weights, self._word_weights[second]) / 2, weights)
        has_number = self._later.vocabulary.are_numbers(first) | self._later.vocabulary.are_numbers(second)
        return np.column_stack([weights, weights * ~has_number, (second > 0) & ~has_number])

    def _matrix(self, batch: _Terms) -> Any:
        """Return a sparse matrix with a row for each passage, and a 1 in the column of each held-out term in it."""
        columns = np.searchsorted(self._columns, batch.terms, side="right") - 1
        is_held = self._columns[columns] == batch.terms
        starts = np.searchsorted(batch.places[is_held], np.arange(batch.size + 1))
        ones = np.ones(starts[-1], np.float32)
        return sparse.csr_array((ones, columns[is_held], starts), (batch.size, len(self._columns)))


def _probes(has: Any, by_chance: np.ndarray, has_number: np.ndarray) -> Any:
    """Return `has` with only each passage's probes. Numbers come last, because a near copy may have others."""
    passages = np.repeat(np.arange(has.shape[0]), np.diff(has.indptr))
    order = np.lexsort((by_chance[has.indices], has_number[has.indices], passages))
    is_probe = by_chance[has.indices] <= PROBE_ROWS
    is_probe[order[np.arange(len(order)) - has.indptr[passages] < PROBES]] = True
    return sparse.csr_array((has.data[is_probe], (passages[is_probe], has.indices[is_probe])), has.shape)
