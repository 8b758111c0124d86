"""trl's padded batches as rows."""

from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.rows import TokenRow

IGNORED = -100


def rows_of(ids: Tensor, attention_mask: Tensor, loss_mask: Tensor, starts: list[int] | None = None) -> list[TokenRow]:
    """`loss_mask` covers the last columns of `ids`. Without `starts`, a prompt ends where the loss begins."""
    is_real = attention_mask.bool()
    scores = torch.nn.functional.pad(loss_mask.bool(), (ids.shape[1] - loss_mask.shape[1], 0))
    rows = []
    for place in range(len(ids)):
        tokens, scored = ids[place][is_real[place]].tolist(), scores[place][is_real[place]].nonzero()[:, 0].tolist()
        rows.append(TokenRow(tokens, scored, starts[place] if starts else [*scored, len(tokens)][0], place=place))
    return rows


def labelled_rows(inputs: dict[str, Any]) -> list[TokenRow]:
    """Of an SFT batch."""
    ids = inputs["input_ids"]
    return rows_of(ids, inputs.get("attention_mask", torch.ones_like(ids)), inputs["labels"][:, 1:] != IGNORED)


def sampled_rows(inputs: dict[str, Any]) -> list[TokenRow]:
    """Of a batch of prompts and the model's completions."""
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
    attention_mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
    return rows_of(ids, attention_mask, loss_mask(inputs), inputs["prompt_mask"].sum(1).tolist())


def loss_mask(inputs: dict[str, Any]) -> Tensor:
    return inputs["completion_mask"] * inputs.get("tool_mask", 1)
