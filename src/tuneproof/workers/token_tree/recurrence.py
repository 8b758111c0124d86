"""Takes over the two parts of a layer that look back without attention: a short convolution, and the gated delta rule.

Qwen3.5's linear attention has both, and LFM2's layers have the first. stretches.py computes them on a token tree, and
lane_states.py for one new token of each sequence. Shapes are as in attention.py, with C channels and a kernel W wide.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers.activations import ACT2FN

CONVOLUTION, RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"
"""What transformers 5.27 calls them in a model's module. It gives both the keywords that the model was called with."""


class RuleInputs(NamedTuple):
    """Each begins with [B, Q, heads]. The state decays by exp(g), and learns each key's value at the rate beta."""

    query: Tensor
    key: Tensor
    value: Tensor
    g: Tensor
    beta: Tensor


class Recurrence(Protocol):
    """A layer calls `convolve`, and then `apply_rule` if it has the rule."""

    def convolve(self, convolution: nn.Conv1d, inputs_BQC: Tensor) -> Tensor:
        """Return the convolution of each token with those before it, without the bias."""

    def apply_rule(self, rule: Callable[..., tuple[Tensor, Tensor]], inputs: RuleInputs) -> Tensor:
        """Return the output as [B, Q, H, D]. `rule` is the model's own, which is a fused kernel where there is one."""


def offer_recurrence(decoder: Any) -> None:
    """Let a pass name its `recurrence`. Like attention.py's, this is never undone, and changes no other pass."""
    _take_over(inspect.getmodule(decoder))


@cache
def _take_over(module: ModuleType) -> None:
    for name, replacement in ((CONVOLUTION, _convolution), (RULE, _rule)):
        if original := vars(module).get(name):
            setattr(module, name, partial(replacement, original))


def _convolution(original: Any, convolution: nn.Conv1d, inputs_BCQ: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if observe := kwargs.pop("observe", None):
        observe((CONVOLUTION, None))
    if (recurrence := kwargs.pop("recurrence", None)) is None:
        return original(convolution, inputs_BCQ, *args, **kwargs)
    output_BQC = recurrence.convolve(convolution, inputs_BCQ.mT)
    if convolution.bias is not None:
        output_BQC = output_BQC + convolution.bias
    return (ACT2FN[kwargs["activation"]](output_BQC) if kwargs.get("activation") else output_BQC).mT


def _rule(original: Any, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    if observe := kwargs.pop("observe", None):
        observe((RULE, None))
    if (recurrence := kwargs.pop("recurrence", None)) is None:
        return original(query, key, value, **kwargs)
    if not kwargs.get("use_qk_l2norm_in_kernel"):
        raise ValueError("this rule's keys are not normalised")
    rule = partial(original, output_final_state=True, use_qk_l2norm_in_kernel=True)
    return recurrence.apply_rule(rule, RuleInputs(query, key, value, kwargs["g"], kwargs["beta"])), None
