"""Runs a model with attention of our own layout, which a token tree and the sampler's cache each supply.

Every layout ends in torch's `scaled_dot_product_attention`. A suffix gives a tensor's shape: B sequences, Q queries,
K keys, H query heads, G key-value heads, and D the width of a head.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tuneproof.workers.models.loading import autocast, without_peft
from tuneproof.workers.token_tree.activations import CachedPass
from tuneproof.workers.token_tree.layers import fused_linear_layers
from tuneproof.workers.token_tree.recurrence import Recurrence, offer_recurrence

Attend = Callable[[Any, Tensor, Tensor, Tensor, float | None], Tensor]
"""Takes an attention layer, its queries as [B, H, Q, D], their keys and values as [B, G, Q, D], and the scale.
It returns the layer's output as [B, H, Q, D]."""
LayerMemory = dict[Any, tuple[Tensor, ...]]
"""What each layer keeps of earlier tokens: attention its keys and values as [B, G, K, D], and a recurrence a state."""


def hidden_states(
    model: Any,
    tokens: list[list[int]],
    positions: list[list[int]],
    attend: Attend,
    recurrence: Recurrence,
    cached_pass: CachedPass | None,
) -> Tensor:
    """Return the model's last hidden states for these tokens. Its layers look back by `attend` and `recurrence`."""
    _take_over(model)
    ids_BQ, positions_BQ = torch.tensor([tokens, positions], device=model.device)
    # transformers builds no mask where it is given one. A model that used this one would fail `tree_obstacle`.
    unused_mask = ids_BQ.new_zeros((), dtype=torch.bool).expand(len(tokens), 1, len(tokens[0]), len(tokens[0]))
    with autocast(model), fused_linear_layers(model, cached_pass):
        output = without_peft(model).base_model(
            input_ids=ids_BQ,
            position_ids=positions_BQ,
            attention_mask=unused_mask,
            use_cache=False,
            attend=attend,
            recurrence=recurrence,
        )
    return output.last_hidden_state


def observed_pass(model: Any, tokens: list[int]) -> tuple[Any, list[tuple[Any, Tensor | None]]]:
    """Return an ordinary pass's output, and the layer and mask of each call that `attend` would have replaced.

    A call that `recurrence` would have replaced has its function's name in place of a layer.
    """
    _take_over(model)
    calls: list[tuple[Any, Tensor | None]] = []
    ids_BQ = torch.tensor([tokens], device=model.device)
    with autocast(model):
        output = without_peft(model)(input_ids=ids_BQ, use_cache=False, output_hidden_states=True, observe=calls.append)
    return output, calls


def _take_over(model: Any) -> None:
    # This holds for the whole process, so an import must not do it. It is not undone after the pass, because
    # activation checkpointing runs the layers again during the backward pass.
    AttentionInterface.register("sdpa", _attention)
    offer_recurrence(without_peft(model).get_decoder())


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **kwargs: Any
) -> Any:
    """A call without `attend` computes what transformers' "sdpa" always did."""
    if observe := kwargs.pop("observe", None):
        observe((layer, attention_mask))
    if (attend := kwargs.pop("attend", None)) is None:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, *args, **kwargs)
    if any(kwargs.get(name) is not None for name in ("position_bias", "softcap", "s_aux")):
        raise ValueError("this attention has a term that the tree does not compute")
    return attend(layer, query, key, value, kwargs.get("scaling")).transpose(1, 2).contiguous(), None


def window_of(layer: Any) -> int | None:
    """Return how many tokens an attention layer sees, its own included, or None if it sees all earlier ones."""
    config = getattr(layer, "config", None)
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask as 0 and -inf. torch would otherwise convert it again in each layer."""
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)


def attend_with_bias(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """Stack the heads that share keys as further queries, so that keys are not copied. `bias` has a row for each."""
    stacked = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    return scaled_dot_product_attention(stacked, key, value, bias, scale=scale).reshape(*query.shape[:3], -1)
