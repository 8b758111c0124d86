"""The recurrent states of decoding, of which each unfinished sequence has its own. Shapes are as in recurrence.py."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tuneproof.workers.token_tree.attention import LayerMemory
from tuneproof.workers.token_tree.recurrence import RuleInputs

EPSILON = 1e-6
"""transformers adds this to the squared length of a query or a key."""


class LaneStates:
    """The `Recurrence` of a pass over one more token of each lane. It is written in place, like `Shelf`."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._buffers: dict[object, Tensor] = {}

    def add(self, computed: LayerMemory, first: int) -> None:
        """Put the states at the ends of a tree's sequences into the lanes from `first` on."""
        for name, (states,) in computed.items():
            if name not in self._buffers:
                self._buffers[name] = states.new_empty(self._lanes, *states.shape[1:])
            self._buffers[name][first : first + len(states)] = states

    def move(self, moves: list[tuple[int, int]]) -> None:
        """Copy the second lane of each pair to the first."""
        if moves and (buffers := list(self._buffers.values())):
            lanes, sources = torch.tensor(moves, device=buffers[0].device).T
            for buffer in buffers:
                buffer.index_copy_(0, lanes, buffer.index_select(0, sources))

    def convolve(self, convolution: nn.Conv1d, inputs_BQC: Tensor) -> Tensor:
        self._layer, before = convolution, self._buffers[convolution][: len(inputs_BQC)]
        window_BWC = torch.cat([before, inputs_BQC], 1)
        before.copy_(window_BWC[:, 1:])
        return (window_BWC * convolution.weight[:, 0].T).sum(1, keepdim=True, dtype=inputs_BQC.dtype)

    def apply_rule(self, rule: Callable[..., tuple[Tensor, Tensor]], inputs: RuleInputs) -> Tensor:
        """The state is most of what a step reads. transformers' loop makes four copies of it, and this makes none."""
        lanes, _, heads, _ = inputs.value.shape
        state = self._buffers[self._layer, "state"][:lanes].flatten(0, 1)
        pair = torch.stack([inputs.query[:, 0], inputs.key[:, 0]], 2).float()
        pair = pair * (pair.square().sum(-1, keepdim=True) + EPSILON).rsqrt()
        query, key = pair.repeat_interleave(heads // pair.shape[1], 1).flatten(0, 1).split(1, 1)
        value, g, beta = (part.float().reshape(len(state), 1, -1) for part in inputs[2:])
        with torch.autocast(state.device.type, enabled=False):
            state.mul_(g.exp())
            state.baddbmm_(key.mT, beta * (value - key @ state))
            output = query @ state * query.shape[-1] ** -0.5
        return output.view_as(inputs.value).to(inputs.value.dtype)
