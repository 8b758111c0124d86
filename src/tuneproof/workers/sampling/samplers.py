"""The contract by which rollouts are sampled, the sampler for a model in this process, and what vLLM's users share."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from tuneproof.workers.models.budget import budgets, within_memory
from tuneproof.workers.models.loading import autocast, context_length, evaluating
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.completions import Completion, add_next_tokens

MAX_ROWS, SHARE_OF_CACHE = 64, 0.25
"""A batch of `generate` holds at most this many rows, and this share of the cache's budget, as it reads all at once."""

Decode = Callable[[Any, Sequence[TokenRow], Sequence[Completion]], Iterator[int]]
"""Given a model, this grows a completion for each prompt, and yields the index of each that is done, in any order."""


class Sampler(Protocol):
    """A sampler fills in completions. For example, this leaves up to 8 greedy tokens in `completion.ids`:

    completion = Completion(DecodingRules(max_new_tokens=8))
    sampler.complete([TokenRow(prompt_ids)], [completion], on_done=lambda: None)
    """

    @property
    def context(self) -> float:
        """The most tokens that a sequence may have."""

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        """Grow each completion until it is done, and call `on_done` once for each."""


class LocalSampler:
    def __init__(self, model: Any, decode: Decode) -> None:
        self.model, self.decode = model, decode
        self.context = context_length(model.config)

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


def decode_plainly(
    model: Any, prompts: Sequence[TokenRow], completions: Sequence[Completion], shares_prompts: bool = False
) -> Iterator[int]:
    """Decode with `generate`, which suits every architecture. A prompt with images is batched only with its copies.

    With `shares_prompts`, the copies of a prompt in one batch start from one pass over it.
    """
    longest = max(len(prompt.ids) for prompt in prompts) + completions[0].rules.max_new_tokens
    size = min(MAX_ROWS, max(1, int(SHARE_OF_CACHE * budgets(model).cache) // longest))

    def batch_key(index: int) -> Any:
        return (id(prompts[index].pictures), prompts[index].ids) if prompts[index].pictures else (0, [])

    order = sorted(
        range(len(prompts)), key=lambda index: (batch_key(index), len(prompts[index].ids), prompts[index].ids)
    )
    for indices in [list(group) for _, group in groupby(order, batch_key)]:
        for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
            _generate(
                model, [prompts[index] for index in batch], [completions[index] for index in batch], shares_prompts
            )
            yield from batch


def _generate(model: Any, prompts: list[TokenRow], completions: list[Completion], shares_prompts: bool) -> None:
    def force_our_tokens(ids: Tensor, scores: Tensor) -> Tensor:
        # `generate` can look one token further than it keeps.
        if rows := [row for row, completion in enumerate(completions) if not completion.is_done]:
            add_next_tokens([completions[row] for row in rows], scores.float(), rows)
        chosen = torch.tensor([[completion.ids[-1]] for completion in completions], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)

    def are_done(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor([completion.is_done for completion in completions], device=ids.device)

    images = prompts[0].pictures
    inputs = [prompts[0].ids] if images else [prompt.ids for prompt in prompts]
    width = max(map(len, inputs))
    padded = [[model.generation_config.pad_token_id] * (width - len(ids)) + ids for ids in inputs]
    mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in inputs]
    # Only a sampling `generate` repeats a prompt with its images. It has no choice, and its draws are undone.
    copies = {"do_sample": True, "top_k": 0, "num_return_sequences": len(prompts)} if len(inputs) < len(prompts) else {}
    with autocast(model), torch.random.fork_rng([]):
        ids_BT, mask_BT = torch.tensor([padded, mask], device=model.device)
        read = _read_each_prompt_once(model, ids_BT, mask_BT) if shares_prompts and not images else {}
        model.generate(
            input_ids=ids_BT,
            attention_mask=mask_BT,
            max_new_tokens=completions[0].rules.max_new_tokens,
            eos_token_id=None,
            logits_processor=[force_our_tokens],
            stopping_criteria=[are_done],
            **copies,
            **read,
            **(images.inputs(model, width) if images else {}),
        )


def _read_each_prompt_once(model: Any, ids_BT: Tensor, mask_BT: Tensor) -> dict[str, Any]:
    """Return arguments for `generate` with a cache of each prompt but its last token, or none if that cannot help.

    Whatever state a layer keeps, such as linear attention's, is copied to the prompt's rows as beam search copies it.
    """
    if mask_BT.sum(1).min() < 2:
        return {}
    distinct, prompt_of_row = torch.stack([ids_BT, mask_BT], 1)[:, :, :-1].unique(dim=0, return_inverse=True)
    if len(distinct) == len(ids_BT):
        return {}
    cache = model.generate(
        input_ids=distinct[:, 0], attention_mask=distinct[:, 1], max_new_tokens=1, return_dict_in_generate=True
    ).cache
    if cache is None or cache.get_seq_length() != distinct.shape[2]:  # `generate` would not know where to go on.
        return {}
    cache.reorder_cache(prompt_of_row)
    for module in model.modules():  # Qwen's vision models keep an offset for each row of the last call, for images.
        if "rope_deltas" in vars(module):
            module.rope_deltas = None
    return {"cache": cache}


def vllm_request(completion: Completion) -> dict[str, Any]:
    """Return a completion's settings as vLLM names them. It has its own seed, so it does not depend on its batch."""
    plain = {"top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0}
    limits = {"max_tokens": completion.rules.max_new_tokens, "stop_token_ids": list(completion.rules.stop_ids)}
    limits["ignore_eos"] = True  # Or vLLM would stop at the model's own EOS ids too.
    return {"temperature": completion.temperature, "seed": completion.seed, **plain, **limits}


def follow(completion: Completion, ids: Sequence[int], log_probs: Sequence[float]) -> None:
    """Give a completion another engine's tokens for as long as its rules allow, which also applies the stop strings."""
    for token, log_prob in zip(ids, log_probs, strict=True):
        if not completion.is_done:
            completion.take(token, log_prob, is_free=True)
