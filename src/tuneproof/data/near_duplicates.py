"""Finds held-out prompts that nearly equal a training prompt, for the data stage, in linear time and fixed memory."""

import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from xxhash import xxh3_64_intdigest

SIMILARITY = 0.8
COMMON_NORM = 0.6
"""This much of a held-out prompt's vector may lie in its commonest terms, which are not searched for."""
PRODUCTS_AT_ONCE, PAIRS_AT_ONCE = 20_000_000, 20_000
TERM_BITS, COUNTER_BITS = 51, 26
ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 2 ** (64 - TERM_BITS), 2**22
# Chinese and Japanese have no spaces, so they are cut into characters.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
ASCII_WORDS = bytes(ord(chr(code).lower()) if code < 128 and WORD.match(chr(code)) else 32 for code in range(256))


class Prompt(NamedTuple):
    text: str
    images: tuple[str, ...] = ()


class _Batch(NamedTuple):
    terms: np.ndarray
    """These are the hashes of each prompt's distinct words and word pairs, one prompt after another."""
    starts: np.ndarray
    images: np.ndarray
    """This holds one hash for each prompt, of the names of its images."""


def near_duplicates(
    held_out: Sequence[str | Prompt], training: Iterable[str | Prompt], scratch: Path | None = None
) -> dict[int, int]:
    """Map the index of each held-out prompt to that of its nearest near-duplicate in training, with the same images.

    Nearness is the cosine of their words and word pairs, weighted by rarity, so that a shared template does not count.
    Rarity is known only at the end, so the terms wait in a file in `scratch`.
    """
    held = list(_batches(held_out))
    # Terms that share a counter seem a little commoner than they are.
    counts = np.zeros(2**COUNTER_BITS, np.uint32)
    prompt_count = batch_count = 0
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for batch in chain(held, _batches(training)):
            np.add.at(counts, _counter(batch.terms), np.uint32(1))
            prompt_count += len(batch.images)
            batch_count += 1
            for array in batch:
                np.save(spool, array)
        spool.seek(0)
        stored = (_Batch(*(np.load(spool) for _ in _Batch._fields)) for _ in range(batch_count))
        search = _Search(held, counts, prompt_count)
        for batch in islice(stored, len(held), None):
            search.compare(batch)
    return {int(index): int(search.nearest[index]) for index in np.flatnonzero(search.best >= SIMILARITY)}


def _counter(terms: np.ndarray) -> np.ndarray:
    return terms >> (TERM_BITS - COUNTER_BITS)


def _spaced(text: str) -> bytes:
    """Return the text's words in lower case, with only spaces between them."""
    if text.isascii():
        return text.encode().translate(ASCII_WORDS).strip()
    return " ".join(WORD.findall(unicodedata.normalize("NFKC", text).casefold())).encode()


def _batches(prompts: Iterable[str | Prompt]) -> Iterator[_Batch]:
    waiting: list[Prompt] = []
    size = 0
    for prompt in prompts:
        waiting.append(Prompt(prompt) if isinstance(prompt, str) else prompt)
        size += len(waiting[-1].text)
        if len(waiting) == ROWS_AT_ONCE or size > CHARACTERS_AT_ONCE:
            yield _batch(waiting)
            waiting, size = [], 0
    if waiting:
        yield _batch(waiting)


def _batch(prompts: list[Prompt]) -> _Batch:
    texts = pa.array([_spaced(prompt.text) or None for prompt in prompts], pa.large_string())
    words = pc.ascii_split_whitespace(texts)
    coded = words.flatten().dictionary_encode()
    vocabulary = coded.dictionary.cast(pa.large_binary()).to_pylist()
    hashes = np.fromiter(map(xxh3_64_intdigest, vocabulary), np.uint64)[coded.indices.to_numpy()]
    rows = np.repeat(np.arange(len(words), dtype=np.uint64) << TERM_BITS, np.diff(words.offsets.to_numpy()))
    pairs = hashes[:-1] * np.uint64(0x9E3779B97F4A7C15) + hashes[1:]
    shift = 64 - TERM_BITS
    # With its row in a term's top bits, one sort finds the repeats within every row.
    tagged = np.sort(np.concatenate([rows | hashes >> shift, (rows[1:] | pairs >> shift)[rows[1:] == rows[:-1]]]))
    tagged = np.concatenate([tagged[:1], tagged[1:][tagged[1:] != tagged[:-1]]])
    starts = np.searchsorted((tagged >> TERM_BITS).astype(np.int64), np.arange(len(words) + 1))
    images = np.array([xxh3_64_intdigest(" ".join(prompt.images).encode()) for prompt in prompts], np.uint64)
    return _Batch((tagged & np.uint64(2**TERM_BITS - 1)).astype(np.int64), starts, images)


class _Search:
    """This keeps, for each held-out prompt, the `best` similarity so far and the `nearest` training prompt's index."""

    def __init__(self, held: list[_Batch], counts: np.ndarray, prompt_count: int) -> None:
        self._counts, self._prompt_count = counts, prompt_count
        self._seen = 0
        self._terms = pa.array(np.unique(np.concatenate([batch.terms for batch in held])))
        self._images = np.concatenate([batch.images for batch in held])
        self._held = sparse.vstack([self._vectors(batch) for batch in held], format="csr")
        self._rare = _without_commonest(self._held).T.tocsr()
        self.best, self.nearest = np.zeros(len(self._images)), np.zeros(len(self._images), int)

    def _vectors(self, batch: _Batch) -> Any:
        """Return the prompts' vectors. They have length 1 over all terms, but columns only for the held-out terms."""
        size = len(batch.images)
        rows = np.repeat(np.arange(size), np.diff(batch.starts))
        rarity = np.log((self._prompt_count + 1) / self._counts[_counter(batch.terms)].clip(1, self._prompt_count))
        weights = rarity / np.sqrt(np.bincount(rows, rarity**2, size)).clip(1e-12)[rows]
        columns = pc.index_in(batch.terms, self._terms).fill_null(-1).to_numpy()
        is_held = columns >= 0
        starts = np.concatenate([[0], np.cumsum(is_held)])[batch.starts]
        return sparse.csr_array((weights[is_held], columns[is_held], starts), (size, len(self._terms) + 1))

    def compare(self, batch: _Batch) -> None:
        vectors = self._vectors(batch)
        step = max(1, PRODUCTS_AT_ONCE // len(self.best))
        for start in range(0, len(batch.images), step):
            # The commonest terms add at most COMMON_NORM, so the rare ones must give the rest.
            partial = (vectors[start : start + step] @ self._rare).tocoo()
            is_close = partial.data >= SIMILARITY - COMMON_NORM - 1e-9
            rows, held = partial.row[is_close] + start, partial.col[is_close]
            is_alike = batch.images[rows] == self._images[held]
            rows, held = rows[is_alike], held[is_alike]
            for first in range(0, len(rows), PAIRS_AT_ONCE):
                self._measure(vectors, rows[first : first + PAIRS_AT_ONCE], held[first : first + PAIRS_AT_ONCE])
        self._seen += len(batch.images)

    def _measure(self, vectors: Any, rows: np.ndarray, held: np.ndarray) -> None:
        similarity = vectors[rows].multiply(self._held[held]).sum(axis=1).round(9)
        for pair in np.flatnonzero((similarity >= SIMILARITY) & (similarity > self.best[held])):
            if similarity[pair] > self.best[held[pair]]:
                self.best[held[pair]], self.nearest[held[pair]] = similarity[pair], self._seen + rows[pair]


def _without_commonest(vectors: Any) -> Any:
    rare = vectors.copy()
    for row in range(rare.shape[0]):
        weights = rare.data[rare.indptr[row] : rare.indptr[row + 1]]
        order = np.argsort(weights)
        weights[order[np.cumsum(weights[order] ** 2) <= COMMON_NORM**2]] = 0
    rare.eliminate_zeros()
    return rare
