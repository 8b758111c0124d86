"""The token budget says how many tokens go through a model at once. It is no setting: it halves if memory runs out.

runtime/budgets.py derives the sizes of a tree and of a sampler's cache from it.
"""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tuneproof.errors import is_out_of_memory
from tuneproof.runtime.budgets import STARTING_TOKEN_BUDGET, Budgets, activations_fit, budgets_for
from tuneproof.runtime.sizes import model_sizes
from tuneproof.settings import Precision

T = TypeVar("T")
TOKEN_BUDGET = dict(STARTING_TOKEN_BUDGET)
SMALLEST_BUDGET = 8


def token_budget(model: Any) -> int:
    return TOKEN_BUDGET[model.device.type]


def budgets(model: Any) -> Budgets:
    """Return how many tokens a tree and a sampler's cache may hold now."""
    sizes, free = model_sizes(model.config.to_dict()), free_bytes(model)
    keeps_activations = free is not None and torch.is_grad_enabled() and not model.is_activation_checkpointing
    return budgets_for(sizes, _precision(model), model.device.type, token_budget(model), free, keeps_activations)


def free_bytes(model: Any) -> int | None:
    """Return what is free on the model's card, with what torch has reserved and does not use. A CPU gives None."""
    if model.device.type != "cuda":
        return None
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def _precision(model: Any) -> Precision:
    return "fp32" if model.get_input_embeddings().weight.dtype == torch.float32 else "bf16"


def can_start_checkpointing(model: Any) -> bool:
    is_on_a_card = free_bytes(model) is not None
    return is_on_a_card and model.supports_gradient_checkpointing and not model.is_activation_checkpointing


def checkpoint_if_needed(model: Any, tokens: int, on_tree: bool) -> None:
    """Turn activation checkpointing on for good if a pass over `tokens` may not fit the card, or memory has run out."""
    if not can_start_checkpointing(model):
        return
    sizes, has_run_out = (
        model_sizes(model.config.to_dict()),
        token_budget(model) < STARTING_TOKEN_BUDGET[model.device.type],
    )
    if (
        has_run_out
        or not sizes
        or not activations_fit(sizes, _precision(model), tokens, on_tree, free_bytes(model) or 0)
    ):
        print("Memory is short: checkpointing activations from now on.", flush=True)
        model.activation_checkpointing_enable()


def within_memory(device: str, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
    """Call `work`, which reads the budget. Each time that memory runs out, undo it and try with half the budget."""
    while True:
        try:
            return work()
        except (MemoryError, RuntimeError) as error:
            if not (is_out_of_memory(error) and halve_budget(device)):
                raise
        # Out here, the traceback no longer holds the failed attempt's tensors.
        undo()
        release_memory()


def halve_budget(device: str) -> bool:
    """Return False if the budget is the smallest already."""
    if TOKEN_BUDGET[device] <= SMALLEST_BUDGET:
        return False
    TOKEN_BUDGET[device] //= 2
    print("Out of memory: trying again with half as many tokens at a time.", flush=True)
    return True


def release_memory() -> None:
    """A model has cycles, and the collector does not know that a card is full."""
    gc.collect()
    torch.cuda.empty_cache()
