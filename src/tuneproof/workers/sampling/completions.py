"""The rules that a sampled turn follows: where it stops, and which tokens it may take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneproof.errors import InputError
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.replies import CLOSE, OPEN
from tuneproof.workers.models.rendering import Renderer


@dataclass(frozen=True)
class DecodingRules:
    max_new_tokens: int
    stop_ids: Sequence[int] = ()
    stop: Sequence[str] = ()
    text: Callable[[Sequence[int]], str] = str
    matcher: Any = None
    """llguidance's, at the start of its grammar."""
    banned: Sequence[int] = ()

    def cut(self, text: str) -> str | None:
        """What comes before the first stop string, if there is one. Reasoning may hold any."""
        start = text.rfind(CLOSE) + len(CLOSE) if CLOSE in text else 0
        end = text.find(OPEN, start) if OPEN in text[start:] else len(text)
        places = [place for stop in self.stop if (place := text.find(stop, start, end)) >= 0]
        return text[: min(places)] if places else None


class Completion:
    """One turn, as it grows."""

    def __init__(self, rules: DecodingRules, temperature: float = 0.0, seed: int = 0) -> None:
        """Temperature 0 is greedy."""
        self.temperature, self.seed = temperature, seed
        # Drawn beforehand, so that a sample does not depend on how the prompts are batched.
        self.draws = np.random.default_rng(seed).random(rules.max_new_tokens) if temperature else None
        self.rules = rules
        self.start_over()

    def start_over(self) -> None:
        """With the same draws."""
        self.ids: list[int] = []
        """With the stop token, if it stopped on one."""
        self.log_probs: list[float] = []
        """The model's own, before the grammar had its say."""
        self.is_free: list[bool] = []
        """False where the grammar left only one token."""
        self.has_stopped = False
        self._matcher = self.rules.matcher and self.rules.matcher.deep_copy()

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.ids) == self.rules.max_new_tokens

    def allowed(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            raise InputError(f"constraint: llguidance gave up ({self._matcher.get_error()[:200]}). Simplify it.")
        return mask

    def take(self, token: int, log_prob: float, is_free: bool) -> None:
        rules = self.rules
        self.ids.append(token)
        self.log_probs.append(log_prob)
        self.is_free.append(is_free)
        self.has_stopped = token in rules.stop_ids or bool(rules.stop and rules.cut(rules.text(self.ids)) is not None)
        if self._matcher and not self.has_stopped:
            self._matcher.consume_token(token)


def extend(completions: Sequence[Completion], logits: Tensor, index: Sequence[int]) -> None:
    """Gives each completion its next token. `index` is its row of `logits`, which equal histories may share."""
    rules, device = completions[0].rules, logits.device
    cases: dict[tuple[int, float], list[Completion]] = {}
    for row, completion in zip(index, completions, strict=True):
        cases.setdefault((row, completion.temperature), []).append(completion)
    temperatures = torch.tensor([[temperature or 1.0] for _, temperature in cases], device=device)
    every = odds = logits[[row for row, _ in cases]].div_(temperatures).log_softmax(-1)
    is_free = [True] * len(cases)
    if rules.banned:
        odds = odds.index_fill(1, torch.tensor(rules.banned, device=device), -torch.inf)
    if rules.matcher:
        allowed = np.stack([same[0].allowed() for same in cases.values()])[:, : logits.shape[1]]
        stops = allowed[:, rules.stop_ids]  # A choice among these is no choice.
        is_free = (allowed.sum(1) - stops.sum(1) + stops.any(1) > 1).tolist()
        odds = odds.masked_fill(~torch.from_numpy(allowed).to(device), -torch.inf).log_softmax(-1)
    chosen = _choose(odds, list(cases.values()))
    for same, free, *taken in zip(
        cases.values(), is_free, chosen.tolist(), every.gather(1, chosen).tolist(), strict=True
    ):
        for completion, token, log_prob in zip(same, *taken, strict=False):
            completion.take(token, log_prob, free)


def _choose(log_probs: Tensor, cases: list[list[Completion]]) -> Tensor:
    """[cases, the most completions of one]: their tokens."""
    draws = np.zeros((len(cases), max(map(len, cases))))
    for row, same in enumerate(cases):
        draws[row, : len(same)] = [0 if one.draws is None else one.draws[len(one.ids)] for one in same]
    chosen = torch.zeros(draws.shape, dtype=torch.long, device=log_probs.device)
    if any(same[0].temperature for same in cases):
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        points = torch.from_numpy(draws).to(chosen.device) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, points, right=True).clamp(max=cumulative.shape[1] - 1)
    if greedy := [row for row, same in enumerate(cases) if not same[0].temperature]:
        chosen[greedy] = log_probs[greedy].argmax(-1, keepdim=True)
    return chosen


def matcher_for(constraint: Constraint, renderer: Renderer, width: int) -> Any:
    """`width` is that of the logits. With thinking on, the reply must follow one closed thought."""
    from llguidance import LLMatcher, hf

    try:
        tokens = hf.from_tokenizer(renderer.tokenizer, max(width, len(renderer.tokenizer)), renderer.stop_ids)
    except ValueError as error:
        raise InputError(f"constraint: llguidance cannot use this model's tokenizer ({error}). Remove it.") from None
    preamble, rules = '" "?' * bool(renderer.lead), ""
    if renderer.thinking or renderer.opens_thought:
        tag = renderer.tokenizer.get_added_vocab()
        opening = "" if renderer.opens_thought else f"<[{tag[OPEN]}]>" if OPEN in tag else f'"{OPEN}"'
        if CLOSE in tag and tokens.is_special_token(tag[CLOSE]):
            preamble = rf"{opening} /(.|\n)*/ <[{tag[CLOSE]}]> /\n{{0,2}}/"
        else:
            preamble, rules = rf"{opening} thought /\n{{0,2}}/", r"thought[lazy]: /(.|\n)*<\/think>/"
    return LLMatcher(tokens, constraint.grammar(preamble, rules), log_level=0)
