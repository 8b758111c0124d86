"""Finds the rows that contain or nearly repeat a held-out item with its answer, for leaks.py.

Two passages are compared by their terms: their words, and pairs of neighbouring words. A term weighs more the rarer
it is, so that a template counts for nothing. Those that look alike are then judged by their answers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tuneproof.data.splits.passages import Kind, Passages, distinct
from tuneproof.data.splits.words import WORD_BITS, is_number

COMMON, RARE = 0.5, 0.01
"""A word that stands in the first share of the prompts weighs nothing, and one in the second weighs the most."""
RARE_WORD = float(np.log(COMMON / RARE))
SUBSTANTIAL = 5 * RARE_WORD
"""Text that weighs less than this, such as "please refund me", may be said by many who never met."""
NEAR, CONTAINED = 0.75, 0.9
"""Substantial passages look alike if they share the first part of both, or the second part of either."""
SAME = 0.95
"""Shorter ones must have this much in common, or be quoted whole."""
SAME_ANSWER = 0.8
"""An answer is repeated if this share of its word pairs is, with all its numbers."""
FEW = 2
PROBES, PROBE_ROWS = 6, 5
"""The search looks for a held-out passage's rarest terms, and for all that so few rows should have by chance."""
PRODUCTS_AT_ONCE, PAIRS_AT_ONCE = 20_000_000, 20_000


class Side(NamedTuple):
    """Some rows of a source."""

    passages: Passages
    rows: Sequence[int]


class Repeat(NamedTuple):
    row: int
    side: int
    held_row: int
    """The row repeats this row of that held-out side."""


class _Lookalike(NamedTuple):
    passage: int
    weight: float
    """The weight of what it shares with a held-out passage."""
    gap: float
    """The share of the two passages' weight that only one of them has."""


def word_shares(sources: Sequence[Passages]) -> np.ndarray:
    """Return each word's share of the prompts: of them all, or of one source, whose own template may have it."""
    size = len(sources[0].vocabulary)
    counts = [np.pad(source.word_counts, (0, size - len(source.word_counts))) for source in sources]
    overall = sum(counts) / sum(source.prompt_count for source in sources)
    # In a small source, an item's own words must not be taken for a template.
    own = [(count - FEW) / source.prompt_count for count, source in zip(counts, sources, strict=True)]
    return np.max([overall, *(np.where(share > COMMON / 2, share, 0) for share in own)], axis=0)


def word_weights(shares: np.ndarray) -> np.ndarray:
    return np.log(COMMON / shares.clip(RARE, COMMON))


def find_repeats(held: Sequence[Side], later: Side, prompts: Sequence[int]) -> Iterator[Repeat]:
    """Yield each repeat of a `held` item among the `later` rows. `prompts` names the prompt of each later row."""
    search = _Search(held, later.passages)
    lookalikes: dict[int, list[_Lookalike]] = defaultdict(list)
    for batch in later.passages.batches(np.flatnonzero(np.isin(later.passages.rows, later.rows))):
        for place, lookalike in search.lookalikes(*batch):
            lookalikes[place].append(lookalike)
    few = min(FEW, later.passages.prompt_count // 20)
    for place, found in sorted(lookalikes.items()):
        side, passage = int(search.sides[place]), int(search.passages[place])
        item = _Item(held[side].passages, passage)
        for lookalike in _repeats_among(found, item, later.passages, prompts, few):
            yield Repeat(int(later.passages.rows[lookalike.passage]), side, int(held[side].passages.rows[passage]))


class _Item:
    """A held-out passage, which tells whether another one gives its answer away."""

    def __init__(self, source: Passages, passage: int) -> None:
        self._answers = [line.split() for line in source.answers(passage).split(b"\n") if line]
        self._words = set(source.words(passage).tolist())

    def is_answered_by(self, source: Passages, passage: int) -> bool:
        """Tell whether that passage's answer, or what its text adds to this one's, holds one of this one's answers."""
        if not self._answers:  # A checker grades it, so to have seen the prompt is enough.
            return True
        reply, added = source.answers(passage).split(), set(source.words(passage).tolist()) - self._words
        return any(
            _holds(reply, answer) or added.issuperset(map(source.vocabulary.ids.get, answer))
            for answer in self._answers
        )


def _holds(reply: list[bytes], answer: list[bytes]) -> bool:
    """Tell whether the reply has all of an answer's numbers, and most of its wording."""
    if len(answer) == 1:
        return answer[0] in reply
    pairs = set(pairwise(answer))
    has_numbers = set(reply).issuperset(filter(is_number, answer))
    return has_numbers and len(pairs.intersection(pairwise(reply))) >= SAME_ANSWER * len(pairs)


def _repeats_among(
    found: list[_Lookalike], item: _Item, source: Passages, prompts: Sequence[int], few: int
) -> list[_Lookalike]:
    """Return the lookalikes that give the item's answer, unless they follow a pattern that a model ought to learn.

    Many rows that share only a short phrase are such a pattern. So are rows of one template that have all sorts of
    answers: to remove just those with the item's answer would teach the model to avoid it. Even among these, a row
    that is much nearer to the item than the others is a repeat.
    """
    answering = [lookalike for lookalike in found if item.is_answered_by(source, lookalike.passage)]
    answering_prompts = {prompts[source.rows[lookalike.passage]] for lookalike in answering}
    other_prompts = {prompts[source.rows[lookalike.passage]] for lookalike in found} - answering_prompts
    is_template = len(other_prompts) > FEW and 3 * len(other_prompts) >= len(answering_prompts)
    is_rare = len(answering_prompts) <= few
    usual_gap = fmean(lookalike.gap for lookalike in found)
    return [
        lookalike
        for lookalike in answering
        if (not is_template and (is_rare or lookalike.weight >= SUBSTANTIAL)) or lookalike.gap < usual_gap / 2
    ]


class _Vectors(NamedTuple):
    has: Any
    """A sparse matrix with a row for each passage, and a 1 in the column of each held-out term that it has."""
    term_counts: np.ndarray
    weights: np.ndarray
    """For each passage, the weight of all its terms, and of those without numbers."""


class _Search:
    """An index of the held-out passages. Each has a place in `sides` and `passages`, which say where it came from."""

    def __init__(self, held: Sequence[Side], later: Passages) -> None:
        shares = word_shares(list(dict.fromkeys([later, *(side.passages for side in held)])))
        self._later, self._word_weights, self._numbers = later, word_weights(shares), later.vocabulary.numbers
        self._sources = [side.passages for side in held]
        asked = [np.flatnonzero(np.isin(source.rows, rows) & (source.kinds != Kind.OTHER)) for source, rows in held]
        self.sides, self.passages = np.repeat(np.arange(len(held)), list(map(len, asked))), np.concatenate(asked)
        self._images = np.concatenate([side.passages.images[own] for side, own in zip(held, asked, strict=True)])

        batches = [
            (len(passages), *self._terms(words, places))
            for side, own in zip(held, asked, strict=True)
            for passages, words, places in side.passages.batches(own)
        ]
        terms = distinct(np.concatenate([terms for _, terms, _ in batches]))
        self._columns, self._term_weights = pa.array(terms), self._weights(terms)
        has, term_counts, weights = zip(*(self._vectors(*batch) for batch in batches), strict=True)
        self._held = _Vectors(sparse.vstack(has, format="csr"), np.concatenate(term_counts), np.concatenate(weights))

        first, second = terms >> WORD_BITS, terms % 2**WORD_BITS
        by_chance = later.prompt_count * shares[first] * np.where(second, shares[second], 1)
        probes = _probes(self._held.has, by_chance, has_number=self._term_weights[:, 1] == 0)
        self._probe_counts, self._probes = np.diff(probes.indptr), probes.T.tocsr()

    def lookalikes(
        self, passages: np.ndarray, words: np.ndarray, places: np.ndarray
    ) -> Iterator[tuple[int, _Lookalike]]:
        """Yield each passage of a batch that looks like a held-out one, after the place of that."""
        vectors = self._vectors(len(passages), *self._terms(words, places))
        for rows, held in self._candidates(vectors):
            shared = vectors.has[rows].multiply(self._held.has[held]) @ self._term_weights
            ours, theirs = vectors.weights[rows], self._held.weights[held]
            smaller, larger = np.minimum(ours, theirs), np.maximum(ours, theirs)
            # Each test is made with their numbers, which are all that sums have, and without, since ids differ.
            is_near = (shared >= SUBSTANTIAL) & ((shared >= NEAR * larger) | (shared >= CONTAINED * smaller))
            has_a_rare_word = shared >= RARE_WORD - 1e-9
            is_alike = (is_near | (has_a_rare_word & (shared >= SAME * larger))).any(axis=1)
            for pair in np.flatnonzero(~is_alike & (has_a_rare_word & (shared >= SAME * theirs))[:, 0]):
                is_alike[pair] = self._is_quoted(passages[rows[pair]], held[pair])
            is_alike &= self._later.images[passages[rows]] == self._images[held]
            gaps = (1 - 2 * shared[:, 0] / (ours + theirs)[:, 0]).round(6)
            found = (values[is_alike].tolist() for values in (held, passages[rows], shared[:, 0], gaps))
            for place, *lookalike in zip(*found, strict=True):
                yield place, _Lookalike(*lookalike)

    def _is_quoted(self, passage: int, place: int) -> bool:
        """Tell whether the held-out passage at this place stands word for word in the other."""
        quotation = self._sources[self.sides[place]].words(self.passages[place])
        return quotation.tobytes() in self._later.words(passage).tobytes()

    def _candidates(self, vectors: _Vectors) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the pairs that have two probes in common, or more if both are long. Very short ones need only one."""
        step = max(1, PRODUCTS_AT_ONCE // len(self.passages))
        for start in range(0, len(vectors.term_counts), step):
            common = (vectors.has[start : start + step] @ self._probes).tocoo()
            rows, held = common.row + start, common.col
            possible = np.minimum(vectors.term_counts[rows], self._probe_counts[held])
            is_close = common.data >= np.maximum(np.minimum(possible, 2), possible / 10)
            rows, held = rows[is_close], held[is_close]
            for first in range(0, len(rows), PAIRS_AT_ONCE):
                yield rows[first : first + PAIRS_AT_ONCE], held[first : first + PAIRS_AT_ONCE]

    def _terms(self, words: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each passage's distinct terms, with its place. A term holds two words' ids, or one and a 0."""
        has_weight = self._word_weights[words] > 0
        words, places = words[has_weight], places[has_weight]
        singles = (places << WORD_BITS | words) << WORD_BITS
        tagged = distinct(np.concatenate([singles, (singles[:-1] | words[1:])[places[:-1] == places[1:]]]))
        return tagged & (2 ** (2 * WORD_BITS) - 1), tagged >> 2 * WORD_BITS

    def _weights(self, terms: np.ndarray) -> np.ndarray:
        """Return each term's weight, and the same with 0 for numbers. A pair weighs half of its commoner word."""
        first, second = terms >> WORD_BITS, terms & (2**WORD_BITS - 1)
        weights = self._word_weights[first]
        weights = np.where(second, np.minimum(weights, self._word_weights[second]) / 2, weights)
        return np.column_stack([weights, weights * ~(self._numbers[first] | self._numbers[second])])

    def _vectors(self, size: int, terms: np.ndarray, places: np.ndarray) -> _Vectors:
        columns = pc.index_in(terms, self._columns).fill_null(-1).to_numpy()
        is_held = columns >= 0
        starts = np.searchsorted(places[is_held], np.arange(size + 1))
        has = sparse.csr_array((np.ones(starts[-1], np.float32), columns[is_held], starts), (size, len(self._columns)))
        weights = np.column_stack([np.bincount(places, part, size) for part in self._weights(terms).T])
        return _Vectors(has, np.bincount(places, minlength=size), weights)


def _probes(has: Any, by_chance: np.ndarray, has_number: np.ndarray) -> Any:
    """Return `has` with only each passage's probes. Numbers come last, because a near copy may have others."""
    passages = np.repeat(np.arange(has.shape[0]), np.diff(has.indptr))
    order = np.lexsort((by_chance[has.indices], has_number[has.indices], passages))
    is_probe = by_chance[has.indices] <= PROBE_ROWS
    is_probe[order[np.arange(len(order)) - has.indptr[passages] < PROBES]] = True
    return sparse.csr_array((has.data[is_probe], (passages[is_probe], has.indices[is_probe])), has.shape)
