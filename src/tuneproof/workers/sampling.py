"""What generates a model's turns: the model in this process, or an engine of its own such as vLLM."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from tuneproof.workers.budget import within_memory
from tuneproof.workers.models import context_length, evaluating
from tuneproof.workers.rows import Row
from tuneproof.workers.rules import Completion

Decode = Callable[[Any, Sequence[Row], Sequence[Completion]], Iterator[int]]
"""Grows a completion for each prompt. Yields the index of each that is done, in no fixed order."""


class Sampler(Protocol):
    @property
    def context(self) -> float:
        """The most tokens that a sequence may have."""

    def complete(self, prompts: Sequence[Row], completions: Sequence[Completion], on_done: Callable[[], None]) -> None:
        """Grows each completion until it is done."""


class OwnSampler:
    def __init__(self, model: Any, decode: Decode) -> None:
        self.model, self.decode, self.context = model, decode, context_length(model.config)

    def complete(self, prompts: Sequence[Row], completions: Sequence[Completion], on_done: Callable[[], None]) -> None:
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
