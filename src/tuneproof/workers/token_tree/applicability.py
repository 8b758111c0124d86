"""Decides, from its config and a short comparison, whether the token tree is right for a model that was just loaded."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tuneproof.errors import is_out_of_memory
from tuneproof.runtime.sizes import TREE_LAYERS
from tuneproof.workers.models.loading import without_peft
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.attention import observed_pass, window_of
from tuneproof.workers.token_tree.decoding import decode_on_tree
from tuneproof.workers.token_tree.recurrence import CONVOLUTION, RULE
from tuneproof.workers.token_tree.scoring import logits_of, tree_log_probs

# Two branches, so that a layer which ignores the mask or the positions gives itself away.
BRANCHES = [[5, 6, 7, 8, 9], [5, 6, 10, 11, 12]]
SHORT_WINDOW = 3
TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.5}
"""BRANCHES may be tokens that a model has hardly seen. On those, rounding alone moved a trained SmolLM2 by 0.002."""
HEAD_TOLERANCE = 0.01


def tree_obstacle(model: Any, vision: bool = False) -> str | None:
    """Return why the tree would be wrong for this model, or None if it is right."""
    if vision:
        return "it reads images"
    try:
        with torch.no_grad(), _short_window(model.config.get_text_config()):
            return _obstacle_in_config(model) or _obstacle_in_structure(model) or _obstacle_in_comparison(model)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return f"it cannot take a tree's mask ({type(error).__name__})"


@contextmanager
def _short_window(config: Any) -> Iterator[None]:
    """Make a sliding window shorter than BRANCHES, which then show whether the same layers have it on both paths."""
    if not (window := getattr(config, "sliding_window", None)):
        yield
        return
    config.sliding_window = SHORT_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window


def _obstacle_in_config(model: Any) -> str | None:
    """Look for what a short comparison cannot show, because it sets in with length."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or [])
    if others := layers - set(TREE_LAYERS):
        return f"it has {', '.join(sorted(others))} layers"
    if not layers and getattr(config, "attention_chunk_size", None):
        return "its attention is cut into chunks"
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(by_layer_type for by_layer_type in rope.values() if isinstance(by_layer_type, dict))]
    if any(parameters.get("rope_type") in ("dynamic", "longrope") for parameters in ropes):
        return "its position encoding depends on the batch's length"
    if config._attn_implementation != "sdpa":
        return "it does not use scaled dot-product attention"
    return None


def _obstacle_in_structure(model: Any) -> str | None:
    """Watch an ordinary pass for what the tree assumes. In bf16, rounding can hide these faults from the comparison."""
    if "position_ids" not in inspect.signature(without_peft(model).base_model.forward).parameters:
        return "it takes no positions"
    output, calls = observed_pass(model, BRANCHES[0])
    config, counts = model.config.get_text_config(), Counter(layer for layer, _ in calls)
    kinds = Counter(getattr(config, "layer_types", None) or [])
    recurrent = kinds["linear_attention"] + kinds["conv"]
    if (counts.pop(CONVOLUTION, 0), counts.pop(RULE, 0)) != (recurrent, kinds["linear_attention"]):
        return "its recurrent layers are not a convolution with or without the gated delta rule"
    if list(counts.values()) != [1] * (config.num_hidden_layers - recurrent):
        return "its layers do not each call transformers' attention once"
    if not all(_is_causal(layer, mask) for layer, mask in calls if layer in counts):
        return "its attention has a mask of its own"
    logits = output.logits.float()
    if (logits_of(model, output.hidden_states[-1]) - logits).norm() > HEAD_TOLERANCE * logits.norm():
        return "it transforms its logits"
    return None


def _is_causal(layer: Any, mask: Tensor | None) -> bool:
    """Tell whether a layer, given this mask, hides just the later tokens and those beyond its window."""
    window = window_of(layer)
    if mask is None:
        return window is None and getattr(layer, "is_causal", True)
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    visible = mask if mask.dtype == torch.bool else mask == 0
    return bool((visible == (causal.triu(1 - window) if window else causal)).all())


def _obstacle_in_comparison(model: Any) -> str | None:
    """Sample and score on a tree, and compare the log-probs of both with those of the ordinary forward pass."""
    completions = [Completion(DecodingRules(max_new_tokens=2)) for _ in BRANCHES]
    activations = ActivationCache()
    activations.clear(capacity=len(BRANCHES[0]))
    list(decode_on_tree(model, list(map(TokenRow, BRANCHES)), completions, activations))
    rows = [TokenRow.ending(ids + completion.ids, 2) for ids, completion in zip(BRANCHES, completions, strict=True)]
    scored = tree_log_probs(model, rows, activations=activations).cpu()
    sampled = torch.tensor([log_prob for completion in completions for log_prob in completion.log_probs])
    gap = (torch.stack([scored, sampled]) - plain_log_probs(model, rows).cpu()).abs().max().item()
    is_close = gap <= TOLERANCE[model.get_input_embeddings().weight.dtype]
    return None if is_close else "its log-probs on a tree differ from a plain pass"
