"""Scoring and generating with the model's ordinary forward pass, which is right for every architecture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.loading import autocast, evaluating, without_peft
from tuneproof.workers.models.rows import TokenRow


def plain_log_probs(model: Any, rows: Sequence[TokenRow], temperature: float = 1.0) -> Tensor:
    """Log-probs of each row's scored tokens, one after another."""
    pieces = []
    for row in rows:
        ids, count = torch.tensor([row.context], device=model.device), row.scored[-1] - row.scored[0] + 1
        images = row.pictures.inputs(model, ids.shape[1]) if row.pictures else {}
        with autocast(model):
            output = without_peft(model)(input_ids=ids, logits_to_keep=count, use_cache=False, **images)
        wanted = output.logits[0, -count:][[position - row.scored[0] for position in row.scored]]
        every = (wanted.float() / temperature).log_softmax(-1)
        pieces.append(every.gather(1, torch.tensor(row.targets, device=model.device)[:, None])[:, 0])
    return torch.cat(pieces)


PROBE_SEQUENCES = 2
PROBE_TOKENS = 8
PROBE_CONTEXT = 256


def probe_rows(sequences: Sequence[Sequence[int]]) -> list[TokenRow]:
    return [TokenRow.ending(sequence, min(PROBE_TOKENS, len(sequence) - 1)) for sequence in sequences]


def take_probe(model: Any, sequences: Sequence[Sequence[int]], on_tree: bool) -> list[float]:
    with evaluating(model):
        if not on_tree:
            return plain_log_probs(model, probe_rows(sequences)).tolist()
        from tuneproof.workers.token_tree.scoring import tree_log_probs  # verl's transformers is too old for it.

        return tree_log_probs(model, probe_rows(sequences)).tolist()
