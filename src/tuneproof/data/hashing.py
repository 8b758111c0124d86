"""Hashes examples by what was read of them. Planning keys stages by these hashes, and the data stage checks them."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic_core import to_json
from xxhash import xxh3_128_digest

from tuneproof.data.example import Example


def row_hash(example: Example, source: Path | None) -> bytes:
    """Return a hash of the source's own fields, whatever the order of its columns."""
    row = to_json(sorted(example.row.items()))
    if source and any(message.images for message in example.messages):
        row = row.replace(to_json(str(source))[:-1], b'"')  # `datasets` gives a folder's images their absolute paths.
    return xxh3_128_digest(row)


def example_hash(example: Example, of_its_row: bytes) -> bytes:
    """Return a hash of all of the example but its place."""
    fields = example.__pydantic_serializer__.to_json(example, exclude={"place", "row"}, exclude_defaults=True)
    return xxh3_128_digest(fields + of_its_row)


def examples_digest(hashes: Iterable[bytes], copies: Mapping[int, str]) -> str:
    """Return what stands for a split in recipes. `copies` says which of its rows count as one item."""
    return joined([*hashes, *(item.encode() for item in copies.values())])


def joined(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()
