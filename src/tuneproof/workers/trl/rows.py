"""trl's padded batches as plain token lists."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORED = -100


class Row(NamedTuple):
    place: int
    """Its index in the batch."""
    ids: list[int]
    """Without padding, and up to the last token that carries loss."""
    scored: int
    """How many tokens at its end carry loss."""

    @property
    def prompt(self) -> list[int]:
        return self.ids[: len(self.ids) - self.scored]


def rows_of(ids: Tensor, attention_mask: Tensor, loss_mask: Tensor) -> list[Row]:
    """`loss_mask` covers the last columns of `ids`."""
    offset, rows = ids.shape[1] - loss_mask.shape[1], []
    for place, (tokens, attends, scores) in enumerate(
        zip(ids.tolist(), attention_mask.tolist(), loss_mask.tolist(), strict=True)
    ):
        columns = [offset + column for column, is_scored in enumerate(scores) if is_scored]
        end = columns[-1] + 1 if columns else len(tokens)
        kept = [token for token, is_real in zip(tokens[:end], attends, strict=False) if is_real]
        rows.append(Row(place, kept, end - columns[0] if columns else 0))
    return rows


def labelled_rows(inputs: dict[str, Any]) -> list[Row]:
    """Of an SFT batch."""
    ids = inputs["input_ids"]
    return rows_of(ids, inputs.get("attention_mask", torch.ones_like(ids)), inputs["labels"][:, 1:] != IGNORED)


def sampled_rows(inputs: dict[str, Any]) -> list[Row]:
    """Of a batch of prompts and the model's completions."""
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
    return rows_of(ids, torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1), inputs["completion_mask"])


def columns(rows: list[Row]) -> tuple[list[list[int]], list[int]]:
    """The sequences and counts that the log-prob functions take."""
    return [row.ids for row in rows], [row.scored for row in rows]
