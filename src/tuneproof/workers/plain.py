"""Scoring and generating with the model's ordinary forward pass, which is right for every architecture."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.budget import token_budget
from tuneproof.workers.models import autocast, without_peft
from tuneproof.workers.rows import Row
from tuneproof.workers.rules import Completion, extend

CACHED_BUDGETS, MAX_ROWS = 8, 64


def plain_log_probs(model: Any, rows: Sequence[Row], temperature: float = 1.0) -> Tensor:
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


def decode_plainly(model: Any, prompts: Sequence[Row], completions: Sequence[Completion]) -> Iterator[int]:
    """Through `generate`. Prompts with images go with their equals only."""
    longest = max(len(prompt.ids) for prompt in prompts) + completions[0].rules.max_new_tokens
    size = min(MAX_ROWS, max(1, CACHED_BUDGETS * token_budget(model) // longest))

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
