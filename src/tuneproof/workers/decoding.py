"""Generates turns, on the token tree or through transformers. From the same draws, both give the same tokens."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tuneproof.workers.models import autocast
from tuneproof.workers.rows import Row
from tuneproof.workers.rules import Completion, extend
from tuneproof.workers.tree import TOKEN_BUDGET, TokenTree, logits, split_by_budget

CACHED_BUDGETS = 8
"""Generated tokens hold no activations, so a tree may grow to this many token budgets."""
MAX_ROWS = 256
"""Each row holds a distribution over the whole vocabulary."""
PLAIN_BATCH = {"cpu": 16, "cuda": 64}

Decode = Callable[[Any, Sequence[Row], Sequence[Completion]], Iterator[int]]
"""Grows a completion for each prompt. Yields the index of each that is done, in no fixed order."""


def decode_on_tree(model: Any, prompts: Sequence[Row], completions: Sequence[Completion]) -> Iterator[int]:
    new_tokens = completions[0].rules.max_new_tokens
    max_rows = min(MAX_ROWS, max(1, CACHED_BUDGETS * TOKEN_BUDGET[model.device.type] // new_tokens))
    for batch in split_by_budget(model, [prompt.ids for prompt in prompts], max_rows):
        _grow(model, [prompts[index].ids for index in batch], [completions[index] for index in batch])
        yield from batch


@torch.no_grad()
def _grow(model: Any, prompts: list[list[int]], completions: list[Completion]) -> None:
    """Each round adds one level to the tree. Finished rows drop out, and rows that agree so far share a node."""
    tree, cache = TokenTree(), DynamicCache()
    tips = {row: tree.add(prompt)[-1] for row, prompt in enumerate(prompts)}
    first, sees = 0, tree.ancestry().to(model.device)
    while True:
        hidden = tree.forward(model, first, sees, cache)
        distinct, index = (torch.tensor(list(tips.values()), device=model.device) - first).unique(return_inverse=True)
        extend([completions[row] for row in tips], logits(model, hidden[distinct]), index.tolist())
        if not (running := {row: tip for row, tip in tips.items() if not completions[row].is_done}):
            return
        # Only new nodes will do: where one prompt is a prefix of another, an old node's hidden state is gone.
        known = len(tree)
        tips = {row: tree.child(tip, completions[row].ids[-1], since=known) for row, tip in running.items()}
        inherited = sees[[parent - first for parent in tree.parents[known:]]]
        first, sees = known, torch.cat([inherited, torch.eye(len(inherited), dtype=torch.bool, device=sees.device)], 1)


def decode_plainly(model: Any, prompts: Sequence[Row], completions: Sequence[Completion]) -> Iterator[int]:
    """Through `generate`, which is right for every architecture. Prompts with images go with their equals only."""
    size = PLAIN_BATCH[model.device.type]

    def kind(index: int) -> Any:
        return (id(prompts[index].pictures), prompts[index].ids) if prompts[index].pictures else (0, [])

    order = sorted(range(len(prompts)), key=lambda index: (kind(index), len(prompts[index].ids)))
    for indices in [list(same) for _, same in groupby(order, kind)]:
        for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
            _generate(model, [prompts[index] for index in batch], [completions[index] for index in batch])
            yield from batch


def _generate(model: Any, prompts: list[Row], completions: list[Completion]) -> None:
    width = max(len(prompt.ids) for prompt in prompts)

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        # `generate` can look one token further than it keeps.
        if rows := [row for row, completion in enumerate(completions) if not completion.is_done]:
            extend([completions[row] for row in rows], scores.float(), rows)
        chosen = torch.tensor([[completion.ids[-1]] for completion in completions], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)

    def are_done(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor([completion.is_done for completion in completions], device=ids.device)

    pad, pictures = model.generation_config.pad_token_id, prompts[0].pictures
    given = prompts[:1] if pictures else prompts
    ids = torch.tensor([[pad] * (width - len(prompt.ids)) + prompt.ids for prompt in given], device=model.device)
    mask = torch.tensor(
        [[0] * (width - len(prompt.ids)) + [1] * len(prompt.ids) for prompt in given], device=ids.device
    )
    # Only a sampling `generate` repeats a prompt with its images. It has no choice, and its draws are undone.
    copies = {"do_sample": True, "top_k": 0, "num_return_sequences": len(prompts)} if len(given) < len(prompts) else {}
    with autocast(model), torch.random.fork_rng([]):
        model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=completions[0].rules.max_new_tokens,
            eos_token_id=None,
            logits_processor=[choose],
            stopping_criteria=[are_done],
            **copies,
            **(pictures.inputs(model, width) if pictures else {}),
        )
