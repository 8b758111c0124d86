"""Calls a user's `prepare` function on a source's rows, as planning/resolve/preparing.py in the parent process asks."""

import random
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from tuneproof.data.formats import limits
from tuneproof.data.formats.prepared import as_json
from tuneproof.data.formats.table import DECODER
from tuneproof.tasks.user.child import server
from tuneproof.tasks.user.child.calls import awaited

BATCH_SECONDS = 1
BATCH_SIZE = 2**22


class PrepareHandler:
    """Takes rows as JSON texts, and returns what the function made of the first few. The parent sends the rest again.

    It stops before a row that fails, so that an error always belongs to the first row of a request.
    """

    description = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._error: Exception | None = None

    def __call__(self, request: dict[str, Any]) -> list[str | None]:
        if self._error:
            raise self._error
        results: list[str | None] = []
        size, deadline = 0, time.monotonic() + BATCH_SECONDS
        for text in request["rows"]:
            try:
                results.append(self._prepared(text))
            except Exception as error:
                self._error = error
                break
            size += len(results[-1] or "")
            if size > BATCH_SIZE or time.monotonic() > deadline:
                break
        return results

    def _prepared(self, text: str) -> str | None:
        # A function that shuffles a row's options then does so alike in every plan, wherever the row stands.
        seed = zlib.crc32(text.encode(errors="replace"))
        random.seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed)
        row = awaited(self._function(DECODER.decode(text)))
        if row is None:
            return None
        if not isinstance(row, Mapping):
            raise TypeError(f"it returned a {type(row).__name__}, and not a dict, or None to leave the row out")
        if limits.is_too_deep(row):
            raise ValueError(f"its row is nested more than {limits.DEPTH} levels deep")
        result = as_json(row)
        result.encode()  # Half of a surrogate pair cannot be stored.
        return result


if __name__ == "__main__":
    server.main({"prepare": PrepareHandler})
