"""Takes the probe: the log-probs of the ends of a few fixed sequences."""

from collections.abc import Sequence
from typing import Any

from tuneproof.workers.models import evaluating
from tuneproof.workers.plain import plain_log_probs
from tuneproof.workers.rows import Row

PROBE_SEQUENCES = 2
PROBE_TOKENS = 8
PROBE_CONTEXT = 256


def probe_rows(sequences: Sequence[Sequence[int]]) -> list[Row]:
    return [Row.ending(sequence, min(PROBE_TOKENS, len(sequence) - 1)) for sequence in sequences]


def take_probe(model: Any, sequences: Sequence[Sequence[int]], on_tree: bool) -> list[float]:
    from tuneproof.workers.fast.scoring import tree_log_probs  # It needs a newer transformers than verl allows.

    with evaluating(model):
        return (tree_log_probs if on_tree else plain_log_probs)(model, probe_rows(sequences)).tolist()
