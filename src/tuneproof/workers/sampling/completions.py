"""A turn while it is sampled: where it stops, which tokens it may take, and how every local sampler picks the next."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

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
    """Gives a whole turn in the common form, in which stop strings are sought."""
    spelt: Callable[[Sequence[int]], str] = str
    """Gives any stretch of a turn as the model wrote it."""
    closing: str = CLOSE
    """What ends a thought, as the model writes it."""
    matcher: Any = None
    """llguidance's matcher at the start of its grammar, if the output is constrained."""
    banned: Sequence[int] = ()

    def cut(self, text: str) -> str | None:
        """Return what comes before the first stop string, or None. Stop strings inside a thought do not count."""
        start = len(text) - len(text.rpartition(CLOSE)[2].lstrip()) if CLOSE in text else 0
        end = text.find(OPEN, start) if OPEN in text[start:] else len(text)
        positions = [text.index(stop, start) for stop in self.stop if stop in text[start:end]]
        return text[: min(positions)] if positions else None

    @cached_property
    def reach(self) -> int:
        """A stop string or the end of a thought lies within this many tokens, with some to spare for hidden ones."""
        return max(len(text.encode()) for text in (*self.stop, self.closing, CLOSE)) + 8


class Completion:
    """One turn as it grows. Temperature 0 is greedy."""

    def __init__(self, rules: DecodingRules, temperature: float = 0.0, seed: int = 0) -> None:
        self.rules, self.temperature, self.seed = rules, temperature, seed
        # Drawn beforehand, so that a sample does not depend on how the prompts are batched.
        self.draws = np.random.default_rng(seed).random(rules.max_new_tokens) if temperature else None
        self.start_over()

    def start_over(self) -> None:
        """Forget the tokens so far, and keep the draws."""
        self.ids: list[int] = []
        """With the stop token, if the turn ended on one."""
        self.log_probs: list[float] = []
        """The model's own, before any grammar was applied."""
        self.is_free: list[bool] = []
        """False where the grammar left only one token."""
        self.has_stopped = False
        self._is_thinking = False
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
        self.has_stopped = token in rules.stop_ids or bool(rules.stop and self._has_stop_string())
        if self._matcher and not self.has_stopped:
            self._matcher.consume_token(token)

    def _has_stop_string(self) -> bool:
        """Only the latest tokens are decoded, unless they hold a stop string that may count."""
        rules = self.rules
        latest = rules.spelt(self.ids[-rules.reach :])
        if CLOSE in latest or "".join(rules.closing.split()) in "".join(latest.split()):
            self._is_thinking = False
        if self._is_thinking or not any(stop in latest for stop in rules.stop):
            return False
        text = rules.text(self.ids)
        self._is_thinking = OPEN in text.rpartition(CLOSE)[2]
        return rules.cut(text) is not None


class NextToken(NamedTuple):
    token: int
    log_prob: float
    is_free: bool


def add_next_tokens(completions: Sequence[Completion], logits: Tensor, logit_rows: Sequence[int]) -> None:
    for completion, choice in zip(completions, next_tokens(completions, logits, logit_rows), strict=True):
        completion.take(*choice)


def next_tokens(completions: Sequence[Completion], logits: Tensor, logit_rows: Sequence[int]) -> list[NextToken]:
    """Pick each completion's next token, from its row of `logits`. Completions that agree so far may share a row."""
    rules, device = completions[0].rules, logits.device
    by_distribution: dict[tuple[int, float], list[Completion]] = {}
    for row, completion in zip(logit_rows, completions, strict=True):
        by_distribution.setdefault((row, completion.temperature), []).append(completion)
    groups = list(by_distribution.values())
    temperatures = torch.tensor([[temperature or 1.0] for _, temperature in by_distribution], device=device)
    rows = torch.tensor([row for row, _ in by_distribution], device=device)
    log_probs = constrained = logits.index_select(0, rows).div_(temperatures).log_softmax(-1)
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
    choices = {
        completion: NextToken(tokens[row][member], token_log_probs[row][member], are_free[row])
        for row, group in enumerate(groups)
        for member, completion in enumerate(group)
    }
    return [choices[completion] for completion in completions]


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
        chosen[greedy] = log_probs.argmax(-1, keepdim=True)[greedy]
    return chosen


def matcher_for(constraint: Constraint, renderer: Renderer, width: int) -> Any:
    """Return llguidance's matcher for logits of that width. With thinking on, one closed thought must come first."""
    from llguidance import LLMatcher, hf

    try:
        tokens = hf.from_tokenizer(renderer.tokenizer, max(width, len(renderer.tokenizer)), renderer.stop_ids)
    except ValueError as error:
        raise InputError(f"constraint: llguidance cannot use this model's tokenizer ({error}). Remove it.") from None
    added = renderer.tokenizer.get_added_vocab()
    special = {token: index for token, index in added.items() if token.strip() and tokens.is_special_token(index)}
    return LLMatcher(tokens, constraint.grammar(*_around_the_answer(renderer, special)), log_level=0)


def _around_the_answer(renderer: Renderer, special: dict[str, int]) -> tuple[str, str, str]:
    """Return in Lark's syntax what the family writes before an answer, the rules for that, and what it writes after."""
    form = renderer.format

    def parts(text: str) -> list[str]:
        runs = groupby(renderer.template.atoms(text) if renderer.template else [text], special.__contains__)
        return [part for is_special, run in runs for part in (run if is_special else ["".join(run)]) if part]

    def literal(text: str) -> str:
        return " ".join(f"<[{special[part]}]>" if part in special else json.dumps(part) for part in parts(text))

    def spaced(text: str) -> str:
        """A model may write fewer or more line breaks than its template does."""
        return rf"{literal(text.rstrip(chr(10)))} /\n{{0,2}}/"

    lead = f"{json.dumps(form.lead)}?" if form.lead else ""
    if not form.opened and (form.is_closed or not renderer.thinking):
        return f"{lead} {literal(form.plain)}", "", literal(form.footer)
    opening = "" if form.opened else f"{lead} {literal(form.opening.removeprefix(form.lead).rstrip())}"
    first, *others = parts(form.between.strip())
    rest = spaced("".join(others) + form.between[len(form.between.rstrip()) :])
    if first in special:
        thought, rules = rf"{opening} /(.|\n)*/ {literal(first)} {rest}", ""
    else:
        closing = re.sub(r"[^\w\s<>]", lambda sign: rf"\x{{{ord(sign[0]):x}}}", first).replace("\n", r"\n")
        thought, rules = f"{opening} thought {rest}", rf"thought[lazy]: /(.|\n)*{closing}/"
    # A family that gives its answer a header can go straight to it, as SFT teaches for a gold without reasoning.
    preamble = f"({thought} | {literal(form.plain)})" if form.header and not form.opened else thought
    return preamble, rules, literal(form.footer)
