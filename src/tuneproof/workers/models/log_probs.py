"""Log-probs from the ordinary forward pass, which is right for every architecture, and the proof's probe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.budget import within_memory
from tuneproof.workers.models.loading import autocast, evaluating, without_peft
from tuneproof.workers.models.rows import TokenRow

FIRST_RELEASE_PROBE_TOKENS = 8


def plain_log_probs(model: Any, rows: Sequence[TokenRow], temperature: float = 1.0) -> Tensor:
    """Return the log-probs of each row's scored tokens, one row after another."""
    by_row = []
    for row in rows:
        ids = torch.tensor([row.context], device=model.device)
        span = row.scored[-1] - row.scored[0] + 1
        images = row.pictures.inputs(model, ids.shape[1]) if row.pictures else {}
        with autocast(model):
            output = without_peft(model)(input_ids=ids, logits_to_keep=span, use_cache=False, **images)
        logits = output.logits[0, -span:][[position - row.scored[0] for position in row.scored]]
        log_probs = (logits.float() / temperature).log_softmax(-1)
        by_row.append(log_probs.gather(1, torch.tensor(row.scored_ids, device=model.device)[:, None])[:, 0])
    return torch.cat(by_row)


def probe_rows(sequences: Sequence[Sequence[int]], scored: Sequence[int] | None) -> list[TokenRow]:
    """Return the rows of a stored `Probe`, given its fields of these names."""
    counts = scored or [min(FIRST_RELEASE_PROBE_TOKENS, len(sequence) - 1) for sequence in sequences]
    return [TokenRow.ending(sequence, count) for sequence, count in zip(sequences, counts, strict=True)]


def take_probe(model: Any, rows: Sequence[TokenRow], on_tree: bool, temperature: float = 1.0) -> list[float]:
    """Return log-probs by which the proof tells whether two copies of a model are the same."""
    with evaluating(model):
        if not on_tree:
            return plain_log_probs(model, rows, temperature).tolist()
        from tuneproof.workers.token_tree.scoring import tree_log_probs  # verl's transformers is too old for it.

        return within_memory(model.device.type, lambda: tree_log_probs(model, rows, temperature)).tolist()
