"""Keeps the passages of a source: the texts of each row that a model could memorise, with the answers that follow.

A row's first passage is its whole prompt. A conversation also has one for each exchange, so that a log which starts
elsewhere, or a question under another system message, is still found. A long reply is a passage too.
"""

import re
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from tuneproof.data.cells import LETTERS
from tuneproof.data.example import Example, Message
from tuneproof.data.shapes.rows.turns import calls_as_text
from tuneproof.data.splits.words import WORD_BITS, Vocabulary, spaced

AT_ONCE, BYTES_AT_ONCE = 2 ** (63 - 2 * WORD_BITS), 2**22
"""A batch has no more passages than this, so that one integer can hold a passage's place in it and two words."""
MINUS = re.compile(r"(?<!\w)-(?=\d)")
LONG_REPLY = 40
"""A reply of more characters than this may quote a held-out item."""


class Kind(IntEnum):
    PROMPT = 0
    LAST_EXCHANGE = 1
    OTHER = 2
    """Text that teaches, but is not asked when its row is held out."""


class _Spool:
    """A list of byte strings in a temporary file, so that a source need not fit into memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._parts: list[np.ndarray] = [np.zeros(1, np.int64)]

    def extend(self, joined: bytes, lengths: Sequence[int] | np.ndarray) -> None:
        self._parts.append(self._file.tell() + np.cumsum(lengths, dtype=np.int64))
        self._file.write(joined)

    def close(self) -> None:
        self._file.write(b"\0")  # An empty file cannot be mapped.
        self._file.flush()
        self._bytes, self._starts = np.asarray(np.memmap(self._file, mode="r")), np.concatenate(self._parts)

    def __getitem__(self, place: int) -> bytes:
        return self._bytes[self._starts[place] : self._starts[place + 1]].tobytes()

    def lengths(self, places: np.ndarray) -> np.ndarray:
        return self._starts[places + 1] - self._starts[places]

    def joined(self, places: np.ndarray) -> np.ndarray:
        """Return the bytes at these places, which must rise. Neighbours are read in one piece."""
        gaps = np.flatnonzero(np.diff(places) != 1)
        starts, ends = self._starts[places[np.r_[0, gaps + 1]]], self._starts[places[np.r_[gaps, -1]] + 1]
        return np.concatenate([self._bytes[start:end] for start, end in zip(starts, ends, strict=True)])


class Passages:
    """Call `add` for every row and then `close`. `rows`, `kinds` and `images` then have an entry for each passage."""

    def __init__(self, vocabulary: Vocabulary, is_unlabelled: bool = False) -> None:
        self.vocabulary, self.is_unlabelled = vocabulary, is_unlabelled
        self._rows, self._kinds, self._images = array("q"), array("b"), array("Q")
        self._words, self._answers = _Spool(), _Spool()
        self._waiting: list[tuple[bytes, bytes, bool]] = []
        self._waiting_bytes = 0
        self.prompt_count = 0
        self.word_counts = np.zeros(0, np.int64)
        """By word id, how many of the `prompt_count` different prompts have the word."""
        self._wordings: list[np.ndarray] = [np.zeros(0, np.uint64)]

    def add(self, row: int, example: Example, turns: Sequence[Message], is_new_prompt: bool) -> None:
        """Take in a row. `turns` are those of its prompt that came from the data."""
        names = " ".join([name for turn in turns for name in turn.images])
        images = xxh3_64_intdigest(names.encode()) if names else 0
        for kind, text, answers in _passages(example, turns):
            self._rows.append(row)
            self._kinds.append(kind)
            self._images.append(images)
            words = spaced(f"{names} {text}" if names else text)
            self._waiting.append((words, b"\n".join(map(_answer_words, answers)), is_new_prompt))
            self._waiting_bytes += len(words)
            if len(self._waiting) == AT_ONCE or self._waiting_bytes > BYTES_AT_ONCE:
                self._store()

    def close(self) -> None:
        self._store()
        self.word_counts = self.word_counts[: len(self.vocabulary)]
        self._words.close()
        self._answers.close()
        self.rows, self.kinds, self.images = np.array(self._rows), np.array(self._kinds), np.array(self._images)
        self.wordings = np.concatenate(self._wordings) + self.images[self.kinds == Kind.PROMPT]
        """For each row, a hash that is equal for prompts that differ only in their numbers and punctuation."""

    def words(self, passage: int) -> np.ndarray:
        return np.frombuffer(self._words[passage], np.int32)

    def answers(self, passage: int) -> bytes:
        """Return the words of each right answer, on a line of its own."""
        return self._answers[passage]

    def batches(self, passages: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield these passages in batches, with all their words' ids and each word's place in the batch."""
        lengths = self._words.lengths(passages)
        batch_of = np.arange(len(passages)) // AT_ONCE + np.cumsum(lengths) // BYTES_AT_ONCE
        for start, end in pairwise([*np.flatnonzero(np.diff(batch_of, prepend=-1)), len(passages)]):
            places = np.repeat(np.arange(end - start), lengths[start:end] // 4)
            yield passages[start:end], self._words.joined(passages[start:end]).view(np.int32), places

    def _store(self) -> None:
        if not self._waiting:
            return
        texts, answers, are_new = zip(*self._waiting, strict=True)
        self._waiting, self._waiting_bytes = [], 0
        words, lengths = self.vocabulary.encode(texts)
        self._words.extend(words.tobytes(), 4 * lengths)
        self._answers.extend(b"".join(answers), list(map(len, answers)))

        # Only whole prompts are counted and compared by their wording.
        is_prompt = np.array(self._kinds[-len(texts) :]) == Kind.PROMPT
        words, places = words[np.repeat(is_prompt, lengths)], np.repeat(np.arange(is_prompt.sum()), lengths[is_prompt])
        is_counted = np.array(are_new)[is_prompt]
        counted = distinct((places << WORD_BITS | words)[is_counted[places]]) & (2**WORD_BITS - 1)
        if len(self.word_counts) < len(self.vocabulary):
            self.word_counts = np.pad(self.word_counts, (0, len(self.vocabulary)))
        np.add.at(self.word_counts, counted, 1)
        self.prompt_count += int(is_counted.sum())

        is_word = ~self.vocabulary.are_numbers(words)
        ends = np.cumsum(np.bincount(places[is_word], minlength=len(is_counted))) * 4
        wording = words[is_word].tobytes()
        hashes = (xxh3_64_intdigest(wording[start:end]) for start, end in pairwise([0, *ends.tolist()]))
        self._wordings.append(np.fromiter(hashes, np.uint64))


def distinct(values: np.ndarray) -> np.ndarray:
    """Return the values in order, each once. `np.unique` of numpy 2.3 hashes them, which is several times slower."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def _answer_words(answer: str) -> bytes:
    return spaced(MINUS.sub("_", answer) if "-" in answer else answer)


def _passages(example: Example, turns: Sequence[Message]) -> Iterator[tuple[Kind, str, Sequence[str]]]:
    answers: Sequence[str] = example.references
    if example.choices:  # An option may have another letter elsewhere.
        options = dict(zip(LETTERS, example.choices, strict=False))
        answers = [options.get(answer, answer) for answer in answers]
    yield Kind.PROMPT, "\n".join([turn.content for turn in turns]), answers
    if len(turns) > 1:
        yield Kind.LAST_EXCHANGE, example.prompt, answers
    if len(turns) > 1 or example.demonstration:
        for question, reply in pairwise([*turns, *example.demonstration]):
            if (question.role, reply.role) == ("user", "assistant"):
                answer = calls_as_text(reply.tool_calls) if reply.tool_calls else reply.content
                yield Kind.OTHER, question.content, [answer]
    if len(example.target) > LONG_REPLY:
        yield Kind.OTHER, example.target, ()
