"""Sequence parallelism with torch's own attention. verl 0.9.1 has it for flash-attn alone, which its lock lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from verl.utils import ulysses


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Each rank comes with its part of the joined sequences for all heads, and attends to all of them for its heads."""
    if (size := ulysses.get_ulysses_sequence_parallel_world_size()) == 1:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    key, value = (repeat_kv(states, query.shape[1] // states.shape[1]) for states in (key, value))
    gathered = [ulysses.gather_seq_scatter_heads(states, seq_dim=2, head_dim=1) for states in (query, key, value)]
    positions = [torch.empty_like(kwargs["position_ids"]) for _ in range(size)]
    ranks = ulysses.get_ulysses_sequence_parallel_group()
    torch.distributed.all_gather(positions, kwargs["position_ids"].contiguous(), ranks)
    starts = (torch.cat(positions, -1)[0] == 0).nonzero()[1:, 0].tolist()
    outputs = [
        _causal(query, key, value, kwargs.get("scaling"), kwargs.get("sliding_window"))
        for query, key, value in zip(*(states.tensor_split(starts, dim=2) for states in gathered), strict=True)
    ]
    output = ulysses.gather_heads_scatter_seq(torch.cat(outputs, 2), head_dim=1, seq_dim=2)
    return output.transpose(1, 2).contiguous(), None


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    if window is None or query.shape[2] <= window:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    mask = query.new_ones(query.shape[2], query.shape[2], dtype=torch.bool).tril().triu(1 - window)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale)


AttentionInterface.register("sdpa", _attention)  # Only verl's ranks import this module.
