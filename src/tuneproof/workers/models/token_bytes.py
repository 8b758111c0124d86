"""Finds each token's bytes, to compare two tokenizers. Decoded text would lose a token's part of a character."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {chr(256 + index): byte for index, byte in enumerate(UNPRINTABLE)}
"""Byte-level tokenizers write each byte as a printable character."""


class TokenBytes:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added_tokens = tokenizer, tokenizer.added_tokens_decoder
        decoder = tokenizer.backend_tokenizer.decoder
        self._decoder_json = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self.of = cache(self._find)

    def _find(self, token: int) -> bytes:
        """Return the token's bytes, which are none for an id that only pads the vocabulary."""
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        if (byte := BYTE_TOKEN.fullmatch(name)) and '"ByteFallback"' in self._decoder_json:
            return bytes.fromhex(byte[1])
        if token in self._added_tokens or not name:
            return name.encode()
        if '"ByteLevel"' in self._decoder_json:
            return bytes(BYTE_OF[character] for character in name)
        # It is decoded after another token, because at the start of a text a decoder drops the space.
        decode = self._tokenizer.backend_tokenizer.decoder.decode if self._decoder_json else " ".join
        return decode(["a", name]).removeprefix("a").encode()


def without_start(pieces: Sequence[bytes], count: int) -> list[bytes]:
    """Return the pieces without their first `count` bytes. A piece that loses all its bytes stays, and is empty."""
    kept = []
    for piece in pieces:
        kept.append(piece[count:])
        count = max(0, count - len(piece))
    return kept
