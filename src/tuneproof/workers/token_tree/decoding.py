"""Generates completions on the fast path, as the `decode` function of a `LocalSampler`.

Prompts are read on a token tree, and each distinct one then gets a lane of the key-value cache. Completions share a
lane for as long as they agree. Each step reads all the weights, so finished rows make room for waiting ones.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuneproof.runtime.budgets import Decoding, plan_lanes
from tuneproof.workers.models.budget import budgets
from tuneproof.workers.models.rows import TokenRow, common_length
from tuneproof.workers.sampling.completions import Completion, add_next_tokens
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.attention import LayerMemory, hidden_states
from tuneproof.workers.token_tree.lanes import LaneCache, compacted
from tuneproof.workers.token_tree.layers import fused_linear_layers
from tuneproof.workers.token_tree.scoring import logits_of
from tuneproof.workers.token_tree.tree import NO_PREFIX, Prefix, TokenTree, split_by_budget

REFILL_AT = 0.75
"""Reading prompts takes a pass of its own, so waiting rows come in once the batch has shrunk to this share."""


def decode_on_tree(
    model: Any,
    prompts: Sequence[TokenRow],
    completions: Sequence[Completion],
    activations: ActivationCache | None = None,
) -> Iterator[int]:
    """Grow a completion for each prompt, and yield the index of each that is done."""
    decoder = _Decoder(model, [prompt.ids for prompt in prompts], completions, activations)
    while decoder.waiting or decoder.lanes:
        done: list[int] = []
        with torch.inference_mode(), fused_linear_layers(model):
            while not done:
                decoder.refill()
                done = decoder.step()
        yield from done


class _Lane(NamedTuple):
    rows: list[int]
    """The indices of the completions that have this lane's tokens."""
    slot: int | None = None
    """Its last token's slot in the activation cache."""


class _Decoder:
    def __init__(
        self,
        model: Any,
        prompts: list[list[int]],
        completions: Sequence[Completion],
        activations: ActivationCache | None,
    ) -> None:
        self._model, self._prompts, self._completions, self._activations = model, prompts, completions, activations
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        groups = [list(members) for _, members in groupby(order, prompts.__getitem__)]
        # What all prompts start with, such as a system message, is read once.
        self._shared = min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        work = Decoding(
            len(prompts), len(groups), self._shared, max(map(len, prompts)), completions[0].rules.max_new_tokens
        )
        self._plan = plan_lanes(work, budgets(model), model.device.type)
        self._cache = LaneCache(self._plan)
        self.lanes: list[_Lane] = []
        self._hidden: list[Tensor] = []  # Joined, these have each lane's last hidden state.
        self.waiting: deque[list[int]] = deque()
        """Groups of rows with one prompt. A group starts together, unless it is larger than the batch."""
        for rows in groups:
            self.waiting += [rows[start : start + self._plan.lanes] for start in range(0, len(rows), self._plan.lanes)]
        self._prefix = NO_PREFIX

    def refill(self) -> None:
        """Read as many of the waiting prompts as there is room for."""
        running = sum(len(lane.rows) for lane in self.lanes)
        if running > REFILL_AT * self._plan.lanes or not self.waiting:
            return
        groups: list[list[int]] = []
        free_prompts = self._plan.prompts - self._cache.prompt_count
        while self.waiting and running + len(self.waiting[0]) <= self._plan.lanes and len(groups) < free_prompts:
            groups.append(self.waiting.popleft())
            running += len(groups[-1])
        own_tokens = [self._prompts[rows[0]][self._shared :] for rows in groups]
        batches = list(split_by_budget(own_tokens, budgets(self._model).tree))
        if self._prefix.length < self._shared and (self.waiting or len(batches) > 1):
            self._prefix = Prefix(self._shared, computed := LayerMemory())
            TokenTree([self._prompts[0][: self._shared]]).forward(self._model, NO_PREFIX, self._activations, computed)
        for batch in batches:
            self._read_prompts([groups[index] for index in batch])

    def _read_prompts(self, groups: list[list[int]]) -> None:
        prompts = [self._prompts[rows[0]] for rows in groups]
        tree, computed = TokenTree(prompts), LayerMemory()
        hidden = tree.forward(self._model, self._prefix, self._activations, computed)
        self._hidden.append(hidden[[path[-1] - self._prefix.length for path in tree.paths]])
        self._cache.add(computed, tree.paths)
        for rows, prompt in zip(groups, prompts, strict=True):
            self.lanes.append(_Lane(rows, self._activations.slots_of(prompt)[-1] if self._activations else None))

    def step(self) -> list[int]:
        """Add a token to each running completion, and return the indices of those that are then done."""
        rows = [row for lane in self.lanes for row in lane.rows]
        lane_of_row = [index for index, lane in enumerate(self.lanes) for _ in lane.rows]
        logits = logits_of(self._model, torch.cat(self._hidden))
        add_next_tokens([self._completions[row] for row in rows], logits, lane_of_row)
        branches: dict[tuple[int, int], list[int]] = {}  # The unfinished rows, by their lane and their new token.
        for row, lane in zip(rows, lane_of_row, strict=True):
            if not self._completions[row].is_done:
                branches.setdefault((lane, self._completions[row].ids[-1]), []).append(row)
        self._extend(branches)
        return [row for row in rows if self._completions[row].is_done]

    def _extend(self, branches: dict[tuple[int, int], list[int]]) -> None:
        """Give each branch a lane, and run the model on its new token."""
        # A lane's first branch stays in it, and the other branches are copied into the lanes that are left.
        order = compacted(list(branches), lambda branch: branch[0])
        sources, tokens = [lane for lane, _ in order], [token for _, token in order]
        self._cache.rearrange(sources)
        if not order:
            self.lanes, self._hidden = [], []
            return
        slots = [lane.slot for lane in self.lanes]
        cached_pass = self._activations.start_pass(tokens, sources, slots) if self._activations else None
        new_slots = slots[-len(order) :] if cached_pass else [None] * len(order)
        self.lanes = [_Lane(branches[branch], slot) for branch, slot in zip(order, new_slots, strict=True)]
        positions = [[length] for length in self._cache.lengths]
        attend = self._cache.next_token_attention(self._model.device)
        ids = [[token] for token in tokens]
        self._hidden = [hidden_states(self._model, ids, positions, attend, self._cache.states, cached_pass)[:, 0]]
