"""Checks the log-probs that a user's own trainer or target returns. The child process imports this, so no torch."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

ROUNDING = 1e-4


def check_log_probs(
    source: str, values: Any, lengths: Sequence[int | None], device: Any = None, needs_gradient: bool = False
) -> list[list[float]]:
    """Return a tensor, array or list as lists, or raise ValueError. `lengths` has each sequence's, or None for any."""
    if device is not None and getattr(values, "device", None) != device:
        where = getattr(values, "device", "no device")
        raise ValueError(f"{source}: the log-probs are on {where}, not on {device}. Return a tensor on that device")
    if needs_gradient and not getattr(values, "requires_grad", False):
        raise ValueError(f"{source}: the log-probs have no gradient. Compute them without `no_grad` or `detach`")
    rows = _listed(values)
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise ValueError(f"{source}: the log-probs must have the shape [sequences, tokens]. Return one for each token")
    if len(rows) != len(lengths):
        raise ValueError(f"{source}: it gave log-probs for {len(rows)} sequences, not {len(lengths)}. Return them all")
    for number, (row, length) in enumerate(zip(rows, lengths, strict=True), start=1):
        if not all(isinstance(value, int | float) for value in row):
            raise ValueError(f"{source}: sequence {number} must hold one number a token. Pick each token's own")
        if length not in (None, len(row)):
            raise ValueError(f"{source}: sequence {number} has {len(row)} log-probs for {length} tokens. Give one each")
    known = [value for row in rows for value in row if not math.isnan(value)]
    if (highest := max(known, default=0)) > ROUNDING:
        are_probs = min(known) >= 0 and highest <= 1
        kind, remedy = ("probabilities", "their logarithm") if are_probs else ("logits", "their `log_softmax`")
        warnings.warn(f"{source}: the log-probs look like {kind}. Return {remedy}.", stacklevel=2)
    return rows


def _listed(values: Any) -> Any:
    if hasattr(values, "tolist"):
        return values.tolist()
    values = math.nan if values is None else values  # As trl has it for a token that vLLM could not score.
    return list(map(_listed, values)) if isinstance(values, list | tuple) else values
