"""Cuts texts of any script into numbered words, for the search for repeats."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

WORD_BITS = 25
CHINESE_AND_JAPANESE = range(0x3040, 0xA000)
SOUTH_EAST_ASIAN = (range(0x0E00, 0x0F00), range(0x1000, 0x10A0), range(0x1780, 0x1800))


class _Spacing(dict[int, str]):
    """A table for `str.translate` that leaves words between spaces.

    Where a script has no spaces, each character, or what ends in a vowel sign, stands for a word.
    """

    def __missing__(self, code: int) -> str:
        character, kind = chr(code), unicodedata.category(chr(code))[0]
        if kind not in "LMN" and character != "_":
            self[code] = " "
        elif code in CHINESE_AND_JAPANESE:
            self[code] = f" {character} "
        elif kind == "M" and any(code in script for script in SOUTH_EAST_ASIAN):
            self[code] = f"{character} "
        else:
            self[code] = character
        return self[code]


SPACING = _Spacing()
ASCII_SPACING = bytes(ord(SPACING[code].lower()) if code < 128 else code for code in range(256))


def spaced(text: str) -> bytes:
    """Return the text's words in lower case, with only spaces between them."""
    if text.isascii():
        return text.encode().translate(ASCII_SPACING).strip()
    return unicodedata.normalize("NFKC", text).casefold().translate(SPACING).encode().strip()


def is_number(word: bytes) -> bool:
    """Tell whether the word has a digit, as ids, dates and amounts do."""
    return len(word.translate(None, b"0123456789")) < len(word)


class Vocabulary(dict[bytes, int]):
    """The words of all of a task's sources. Looking one up gives it the next id, from 1."""

    def __init__(self) -> None:
        super().__init__({b"": 0})
        self._numbers = bytearray(1)

    def __missing__(self, word: bytes) -> int:
        if len(self) == 2**WORD_BITS:  # Words that first appear so late are taken for one.
            return len(self) - 1
        self._numbers.append(is_number(word))
        return self.setdefault(word, len(self))

    def encode(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of all words in these `spaced` texts, and how many each text has."""
        # pyarrow's own conversions from and to Python would import pandas, which takes longer than a small plan.
        lengths = np.array([0, *map(len, texts)], np.int64)
        buffers = [np.packbits(lengths[1:] > 0, bitorder="little"), np.cumsum(lengths), b"".join(texts)]
        strings = pa.Array.from_buffers(pa.large_string(), len(texts), list(map(pa.py_buffer, buffers)))
        words = pc.ascii_split_whitespace(strings)
        coded = words.flatten().dictionary_encode()
        ids = np.fromiter(map(self.__getitem__, coded.dictionary.view(pa.large_binary()).to_pylist()), np.int32)
        return ids[np.from_dlpack(coded.indices).view(np.int32)], np.diff(np.from_dlpack(words.offsets))

    def are_numbers(self, ids: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._numbers, bool)[ids]
