"""The bytes that each token stands for. A token may hold a part of a character, which its decoded text would lose."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(byte for byte in range(256) if byte not in PRINTABLE)
}
"""Byte-level tokenizers write each byte as a printable character."""


class TokenBytes:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        decoder = tokenizer.backend_tokenizer.decoder
        self._kind = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self.of = cache(self._find)

    def _find(self, token: int) -> bytes:
        """Nothing for an id that only pads the vocabulary."""
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        if (byte := BYTE_TOKEN.fullmatch(name)) and '"ByteFallback"' in self._kind:
            return bytes.fromhex(byte[1])
        if token in self._added or not name:
            return name.encode()
        if '"ByteLevel"' in self._kind:
            return bytes(BYTE_OF[character] for character in name)
        # After another token, because at the start of a text a decoder drops the space.
        decode = self._tokenizer.backend_tokenizer.decoder.decode if self._kind else " ".join
        return decode(["a", name]).removeprefix("a").encode()


def without_start(pieces: Sequence[bytes], count: int) -> list[bytes]:
    """Without their first `count` bytes. A piece that loses all stays, as an empty one."""
    kept = []
    for piece in pieces:
        kept.append(piece[count:])
        count = max(0, count - len(piece))
    return kept
