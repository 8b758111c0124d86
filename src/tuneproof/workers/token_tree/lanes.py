"""The cache of decoding, in which each unfinished sequence has a lane, and what lanes have in common is stored once.

A sequence lies on up to three shelves: the start that all prompts share, the rest of its prompt, and its own tokens.
A new token attends to each part apart, and the results are joined by their softmaxes' sums, which is exact (Hydragen,
arXiv 2402.05099). So a step reads 16 shots once, and not once for each lane. Shapes are as in attention.py.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tuneproof.runtime.budgets import LanePlan
from tuneproof.workers.token_tree.attention import Attend, LayerMemory
from tuneproof.workers.token_tree.lane_states import LaneStates
from tuneproof.workers.token_tree.shelves import Reading, Shelf, moves_to

T = TypeVar("T")


class LaneCache:
    """The lanes in use are always the first ones."""

    def __init__(self, plan: LanePlan) -> None:
        self._plan = plan
        self._shared, self._prompts = Shelf(1, plan.shared), Shelf(plan.prompts, plan.prompt_tokens)
        self._own = Shelf(plan.lanes, plan.lane_tokens)
        self._prompt_of_lane: list[int] = []
        self.states = LaneStates(plan.lanes)

    @property
    def lengths(self) -> list[int]:
        return [span.stop for span in self._own.spans]

    @property
    def prompt_count(self) -> int:
        return len(set(self._prompt_of_lane))

    def add(self, computed: LayerMemory, paths: Sequence[list[int]]) -> None:
        """Start a lane for each path through a tree, given what that tree's pass kept."""
        keys: LayerMemory = {layer: parts for layer, parts in computed.items() if len(parts) == 2}
        self.states.add({name: parts for name, parts in computed.items() if name not in keys}, len(self._own.spans))
        if self._plan.shared and not self._shared.spans:
            self._shared.add(keys, paths[:1], [range(self._plan.shared)])
        spans = [range(self._plan.shared, len(path)) for path in paths]
        self._prompt_of_lane += range(self.prompt_count, self.prompt_count + len(paths))
        if self._plan.prompt_tokens:
            self._prompts.add(keys, paths, spans)
            spans = [range(span.stop, span.stop) for span in spans]
        self._own.add(keys, paths, spans)

    def rearrange(self, sources: list[int]) -> None:
        """Make lane i a copy of lane `sources[i]`, and free the other lanes and the prompts that only they had."""
        self._own.rearrange(sources)
        self.states.move(moves_to(sources))
        prompts = [self._prompt_of_lane[source] for source in sources]
        order = compacted(sorted(set(prompts)), lambda prompt: prompt)
        if self._plan.prompt_tokens:
            self._prompts.rearrange(order)
        rows = {prompt: row for row, prompt in enumerate(order)}
        self._prompt_of_lane = [rows[prompt] for prompt in prompts]

    def next_token_attention(self, device: torch.device) -> Attend:
        """Make room for one more token in each lane, and return the attention of the pass over those tokens."""
        positions_B, lanes = torch.tensor(self.lengths, device=device), range(len(self._own.spans))
        self._own.spans = [range(span.start, span.stop + 1) for span in self._own.spans]
        owners = (self._own, lanes), (self._prompts, self._prompt_of_lane), (self._shared, [0] * len(lanes))
        readings = [Reading(shelf, rows, positions_B) for shelf, rows in owners if shelf.spans]

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            readings[0].write(layer, key, value)
            parts = (reading.attend(layer, query[:, :, 0], scale) for reading in readings)
            output, log_sum = next(parts)
            for other, other_log_sum in parts:
                output = output.lerp(other, (other_log_sum - log_sum).sigmoid().to(output.dtype))
                log_sum = log_sum.logaddexp(other_log_sum)
            return output[:, :, None]

        return attend


def compacted(items: Sequence[T], home: Callable[[T], int]) -> list[T]:
    """Order the items so that as many as can be are in their home rows, and the others fill the gaps."""
    staying = {home(item): item for item in reversed(items) if home(item) < len(items)}
    moving = (item for item in items if staying.get(home(item)) != item)
    return [staying[row] if row in staying else next(moving) for row in range(len(items))]
