"""Scoring and generating with the model's ordinary forward pass, which is right for every architecture."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from tuneproof.workers.models.budget import token_budget, within_memory
from tuneproof.workers.models.loading import autocast, context_length, evaluating
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.completions import Completion, extend

CACHED_BUDGETS, MAX_ROWS = 8, 64


def decode_plainly(model: Any, prompts: Sequence[TokenRow], completions: Sequence[Completion]) -> Iterator[int]:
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


def _generate(model: Any, prompts: list[TokenRow], completions: list[Completion]) -> None:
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


Decode = Callable[[Any, Sequence[TokenRow], Sequence[Completion]], Iterator[int]]
"""Grows a completion for each prompt. Yields the index of each that is done, in no fixed order."""


class Sampler(Protocol):
    @property
    def context(self) -> float:
        """The most tokens that a sequence may have."""

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        """Grows each completion until it is done."""


class LocalSampler:
    def __init__(self, model: Any, decode: Decode) -> None:
        self.model, self.decode, self.context = model, decode, context_length(model.config)

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        waiting = dict(enumerate(completions))

        def decode() -> None:
            indices = list(waiting)
            for done in self.decode(self.model, [prompts[index] for index in indices], list(waiting.values())):
                del waiting[indices[done]]
                on_done()

        def start_over() -> None:
            for completion in waiting.values():
                completion.start_over()

        with evaluating(self.model):
            within_memory(self.model.device.type, decode, start_over)


def request_of(completion: Completion) -> dict[str, Any]:
    """As vLLM names the settings. Each request has its own seed, so a sample does not depend on its batch."""
    rules = completion.rules
    plain = {"top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0}
    lengths = {"max_tokens": rules.max_new_tokens, "stop_token_ids": list(rules.stop_ids)}
    return {"temperature": completion.temperature, "seed": completion.seed, **plain, **lengths}


def follow(completion: Completion, ids: Sequence[int], log_probs: Sequence[float]) -> None:
    """Takes another engine's tokens for as long as the rules allow, which also applies the stop strings."""
    for token, log_prob in zip(ids, log_probs, strict=True):
        if not completion.is_done:
            completion.take(token, log_prob, is_free=True)
    if not completion.is_done:
        raise RuntimeError(f"the sampler gave up after {len(ids)} tokens, with no stop token among them")
