"""A turn while it is sampled: where it stops, which tokens it may take, and how every local sampler picks the next."""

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
    """This is llguidance's matcher at the start of its grammar, if the output is constrained."""
    banned: Sequence[int] = ()

    def cut(self, text: str) -> str | None:
        """Return what comes before the first stop string, or None. Stop strings inside a thought do not count."""
        start = text.rfind(CLOSE) + len(CLOSE) if CLOSE in text else 0
        end = text.find(OPEN, start) if OPEN in text[start:] else len(text)
        positions = [text.index(stop, start) for stop in self.stop if stop in text[start:end]]
        return text[: min(positions)] if positions else None


class Completion:
    """This is one turn as it grows. Temperature 0 is greedy."""

    def __init__(self, rules: DecodingRules, temperature: float = 0.0, seed: int = 0) -> None:
        self.rules, self.temperature, self.seed = rules, temperature, seed
        # Drawn beforehand, so that a sample does not depend on how the prompts are batched.
        self.draws = np.random.default_rng(seed).random(rules.max_new_tokens) if temperature else None
        self.start_over()

    def start_over(self) -> None:
        """Forget the tokens so far, and keep the draws."""
        self.ids: list[int] = []
        """These include the stop token, if the turn ended on one."""
        self.log_probs: list[float] = []
        """These are the model's own, before any grammar was applied."""
        self.is_free: list[bool] = []
        """This is False where the grammar left only one token."""
        self.has_stopped = False
        self._matcher = self.rules.matcher and self.rules.matcher.deep_copy()

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.ids) == self.rules.max_new_tokens

    def allowed_tokens(self) -> np.ndarray:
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


def add_next_tokens(completions: Sequence[Completion], logits: Tensor, logit_rows: Sequence[int]) -> None:
    """Give each completion its next token, from its row of `logits`. Completions that agree so far may share a row."""
    rules, device = completions[0].rules, logits.device
    by_distribution: dict[tuple[int, float], list[Completion]] = {}
    for row, completion in zip(logit_rows, completions, strict=True):
        by_distribution.setdefault((row, completion.temperature), []).append(completion)
    groups = list(by_distribution.values())
    temperatures = torch.tensor([[temperature or 1.0] for _, temperature in by_distribution], device=device)
    log_probs = constrained = logits[[row for row, _ in by_distribution]].div_(temperatures).log_softmax(-1)
    are_free = [True] * len(groups)
    if rules.banned:
        constrained = constrained.index_fill(1, torch.tensor(rules.banned, device=device), -torch.inf)
    if rules.matcher:
        allowed = np.stack([group[0].allowed_tokens() for group in groups])[:, : logits.shape[1]]
        stops = allowed[:, rules.stop_ids]  # A choice among these is no choice.
        are_free = (allowed.sum(1) - stops.sum(1) + stops.any(1) > 1).tolist()
        constrained = constrained.masked_fill(~torch.from_numpy(allowed).to(device), -torch.inf).log_softmax(-1)
    chosen = _choose(constrained, groups)
    tokens, token_log_probs = chosen.tolist(), log_probs.gather(1, chosen).tolist()
    for row, group in enumerate(groups):
        for member, completion in enumerate(group):
            completion.take(tokens[row][member], token_log_probs[row][member], are_free[row])


def _choose(log_probs: Tensor, groups: list[list[Completion]]) -> Tensor:
    """Return the tokens as [groups, members of the largest group]. Each group has one row of `log_probs`."""
    draws = np.zeros((len(groups), max(map(len, groups))))
    for row, group in enumerate(groups):
        draws[row, : len(group)] = [0 if member.draws is None else member.draws[len(member.ids)] for member in group]
    chosen = torch.zeros(draws.shape, dtype=torch.long, device=log_probs.device)
    if any(group[0].temperature for group in groups):
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        points = torch.from_numpy(draws).to(chosen.device) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, points, right=True).clamp(max=cumulative.shape[1] - 1)
    if greedy := [row for row, group in enumerate(groups) if not group[0].temperature]:
        chosen[greedy] = log_probs[greedy].argmax(-1, keepdim=True)
    return chosen


def matcher_for(constraint: Constraint, renderer: Renderer, width: int) -> Any:
    """Return llguidance's matcher for logits of that width. With thinking on, one closed thought must come first."""
    from llguidance import LLMatcher, hf

    try:
        tokens = hf.from_tokenizer(renderer.tokenizer, max(width, len(renderer.tokenizer)), renderer.stop_ids)
    except ValueError as error:
        raise InputError(f"constraint: llguidance cannot use this model's tokenizer ({error}). Remove it.") from None
    preamble = '" "?' if renderer.lead else ""
    rules = ""
    if renderer.thinking or renderer.opens_thought:
        added = renderer.tokenizer.get_added_vocab()
        open_tag = f"<[{added[OPEN]}]>" if OPEN in added else f'"{OPEN}"'
        opening = "" if renderer.opens_thought else open_tag
        if CLOSE in added and tokens.is_special_token(added[CLOSE]):
            preamble = rf"{opening} /(.|\n)*/ <[{added[CLOSE]}]> /\n{{0,2}}/"
        else:
            preamble, rules = rf"{opening} thought /\n{{0,2}}/", r"thought[lazy]: /(.|\n)*<\/think>/"
    return LLMatcher(tokens, constraint.grammar(preamble, rules), log_level=0)
