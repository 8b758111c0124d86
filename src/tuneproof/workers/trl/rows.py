"""Reads trl's padded batches as rows of tokens, for the trainers and the evidence recorder."""

from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.rows import TokenRow

IGNORED = -100
EXAMPLE = "example"
"""Under this key, a batch holds the index of each row's example."""


def labelled_rows(inputs: dict[str, Any]) -> list[TokenRow]:
    """Return the rows of an SFT batch."""
    ids = inputs["input_ids"]
    return _rows(ids, inputs.get("attention_mask", torch.ones_like(ids)), inputs["labels"][:, 1:] != IGNORED)


def sampled_rows(inputs: dict[str, Any]) -> list[TokenRow]:
    """Return the rows of a batch of prompts and the model's completions."""
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
    attention_mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
    return _rows(ids, attention_mask, loss_mask(inputs), inputs["prompt_mask"].sum(1).tolist())


def with_reference(rows: list[TokenRow], inputs: dict[str, Any]) -> list[tuple[TokenRow, list[float]]]:
    """Pair each row of a GRPO batch with the KL reference's log-probs of its scored tokens."""
    by_row = inputs["ref_per_token_logps"].tolist()
    return [(row, [by_row[row.place][position - row.start] for position in row.scored]) for row in rows]


def loss_mask(inputs: dict[str, Any]) -> Tensor:
    return inputs["completion_mask"] * inputs.get("tool_mask", 1)


def _rows(ids: Tensor, attention_mask: Tensor, loss_mask: Tensor, starts: list[int] | None = None) -> list[TokenRow]:
    """`loss_mask` covers the last columns of `ids`. Without `starts`, a prompt ends where the loss begins."""
    has_loss = torch.nn.functional.pad(loss_mask.bool(), (ids.shape[1] - loss_mask.shape[1], 0))
    # Each copy from a card waits for it, so the whole batch comes in one.
    by_row = torch.stack([ids, attention_mask, has_loss], dim=1).cpu().numpy()
    rows = []
    for place, (padded, is_real, is_scored) in enumerate(by_row):
        tokens, scored = padded[is_real > 0].tolist(), is_scored[is_real > 0].nonzero()[0].tolist()
        start = starts[place] if starts else min(scored, default=len(tokens))
        rows.append(TokenRow(tokens, scored, start, place=place))
    return rows
