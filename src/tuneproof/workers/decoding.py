"""Generates completions, on the token tree or through transformers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from tuneproof.workers.models import autocast
from tuneproof.workers.tree import TOKEN_BUDGET, TokenTree, logits, split_by_budget

CACHED_BUDGETS = 8
"""Generated tokens hold no activations, so a tree may grow to this many token budgets."""
MAX_ROWS = 256
"""Each row holds a distribution over the whole vocabulary."""
PLAIN_BATCH = 16


class Completion(NamedTuple):
    ids: list[int]
    """With the stop token, if it stopped."""
    log_probs: list[float]


def decode_on_tree(
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: list[int], temperature: float = 0.0
) -> Iterator[tuple[int, Completion]]:
    """Yields each prompt's index and completion, in no fixed order. Temperature 0 is greedy."""
    # Drawn beforehand, so that a sample does not depend on how the prompts are batched.
    draws = torch.rand(len(prompts), max_new_tokens, dtype=torch.float64) if temperature else None
    max_rows = min(MAX_ROWS, max(1, CACHED_BUDGETS * TOKEN_BUDGET[model.device.type] // max_new_tokens))
    for batch in split_by_budget(model, prompts, max_rows):
        rows, own_draws = [prompts[index] for index in batch], None if draws is None else draws[batch]
        yield from zip(batch, _grow(model, rows, max_new_tokens, stop_ids, temperature, own_draws), strict=True)


@torch.no_grad()
def _grow(
    model: Any,
    prompts: list[Sequence[int]],
    max_new_tokens: int,
    stop_ids: list[int],
    temperature: float,
    draws: Tensor | None,
) -> list[Completion]:
    """Each round adds one level to the tree. Finished rows drop out, and rows that agree so far share a node."""
    tree, cache = TokenTree(), DynamicCache()
    completions = [Completion([], []) for _ in prompts]
    tips = {row: tree.add(prompt)[-1] for row, prompt in enumerate(prompts)}
    first, sees = 0, tree.ancestry().to(model.device)
    for position in range(max_new_tokens):
        hidden = tree.forward(model, first, sees, cache)
        distinct, index = (torch.tensor(list(tips.values()), device=model.device) - first).unique(return_inverse=True)
        every = (logits(model, hidden[distinct]) / (temperature or 1.0)).log_softmax(-1)
        chosen = every.argmax(-1)[index] if draws is None else _draw(every, index, draws[list(tips), position])
        for row, token, log_prob in zip(tips, chosen.tolist(), every[index, chosen].tolist(), strict=True):
            completions[row].ids.append(token)
            completions[row].log_probs.append(log_prob)
        running = {row: tip for row, tip in tips.items() if completions[row].ids[-1] not in stop_ids}
        if not running:
            break
        # Only new nodes will do: where one prompt is a prefix of another, an old node's hidden state is gone.
        known = len(tree)
        tips = {row: tree.child(tip, completions[row].ids[-1], since=known) for row, tip in running.items()}
        inherited = sees[[parent - first for parent in tree.parents[known:]]]
        first, sees = known, torch.cat([inherited, torch.eye(len(inherited), dtype=torch.bool, device=sees.device)], 1)
    return completions


def _draw(log_probs: Tensor, index: Tensor, draws: Tensor) -> Tensor:
    cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)[index]
    points = draws.to(cumulative.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp(max=cumulative.shape[1] - 1)


def decode_plainly(
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: list[int], temperature: float = 0.0
) -> Iterator[tuple[int, Completion]]:
    """Through `generate`, without log-probs. Batches hold prompts of one length, so padding has no say."""
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    by_length: dict[int, list[int]] = {}
    for index, prompt in enumerate(prompts):
        by_length.setdefault(len(prompt), []).append(index)
    for length, indices in by_length.items():
        for start in range(0, len(indices), PLAIN_BATCH):
            batch = indices[start : start + PLAIN_BATCH]
            ids = torch.tensor([list(prompts[index]) for index in batch], device=model.device)
            with autocast(model):
                output = model.generate(
                    input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **sampling
                )
            for index, row in zip(batch, output[:, length:].tolist(), strict=True):
                end = next((place + 1 for place, token in enumerate(row) if token in stop_ids), len(row))
                yield index, Completion(row[:end], [])
