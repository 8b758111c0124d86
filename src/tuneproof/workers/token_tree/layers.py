"""A faster forward pass for linear layers, with and without LoRA, during a pass over a tree. It is for fp32 on a CPU.

PEFT computes a LoRA layer as several modules, each with a new tensor. Here it is one operation that adds in place,
and whose result can come from the activation cache. `a` and `b` are LoRA's two matrices, or None without an adapter.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tuneproof.workers.models.loading import without_peft
from tuneproof.workers.token_tree.activations import CachedPass

LARGE_WEIGHT = 2**16
"""Below this many elements, oneDNN takes longer to prepare a product than it saves."""

_layers_of_model: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()
_current_pass: ContextVar[CachedPass | None] = ContextVar("current_pass", default=None)


@contextmanager
def fused_linear_layers(model: Any, cached_pass: CachedPass | None = None) -> Iterator[None]:
    """Replace the layers' `forward` within this block only, so that the ordinary pass stays an independent check."""
    embedding = model.get_input_embeddings().weight
    applies = embedding.is_cpu and embedding.dtype == torch.float32
    layers = [layer for layer in _linear_layers(model) if "forward" not in vars(layer)] if applies else []
    for layer in layers:
        if forward := _fused_forward_for(layer):
            vars(layer)["forward"] = forward
    token = _current_pass.set(cached_pass)
    try:
        yield
    finally:
        _current_pass.reset(token)
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear_layers(model: Any) -> list[Any]:
    """List them once for each wrapping of a model, because walking its modules takes as long as a decoding step."""
    if model not in _layers_of_model:
        layers = []
        waiting = list(without_peft(model).children())
        while waiting:
            module = waiting.pop()
            if type(getattr(module, "base_layer", module)) is not nn.Linear:
                waiting += module.children()
            elif type(module) in (nn.Linear, lora.Linear):
                layers.append(module)
        _layers_of_model[model] = layers
    return _layers_of_model[model]


def _fused_forward_for(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """Return None for a layer that does anything but the plain sum, or whose own weights are being trained."""
    base = getattr(layer, "base_layer", layer)
    adapter = None, None, 0.0
    if base is not layer and not (layer.disable_adapters or layer.merged):
        name, *others = layer.active_adapters
        if others or layer.lora_variant or name not in layer.lora_A or layer.lora_A[name].weight.dtype != torch.float32:
            return None
        adapter = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
    return None if base.weight.requires_grad else partial(_fused_forward, (base.weight, base.bias, *adapter))


def _fused_forward(parameters: tuple[Any, ...], hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])
    output = _LoraLinear.apply(rows, *parameters) if torch.is_grad_enabled() else _lora_linear(rows, *parameters)
    return output.view(*hidden.shape[:-1], -1)


class _LoraLinear(torch.autograd.Function):
    """Computes rows·Wᵀ + scale·rows·Aᵀ·Bᵀ, with W frozen. Both directions add the adapter's part in place."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Any, a: Any, b: Any, scale: float) -> Tensor:
        context.save_for_backward(None if a is None else rows, weight, a, b)
        context.scale = scale
        return _lora_linear(rows, weight, bias, a, b, scale)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b = context.saved_tensors
        grad_rows = _linear(grad_output, weight.T, None) if context.needs_input_grad[0] else None
        if a is None:
            return grad_rows, None, None, None, None, None
        grad_low_rank = (grad_output @ b).mul_(context.scale)
        if grad_rows is not None:
            grad_rows.addmm_(grad_low_rank, a)
        return grad_rows, None, None, grad_low_rank.T @ rows, grad_output.T @ (rows @ a.T).mul_(context.scale), None


def _lora_linear(rows: Tensor, weight: Tensor, bias: Any, a: Any, b: Any, scale: float) -> Tensor:
    def compute(inputs: Tensor) -> Tensor:
        output = _linear(inputs, weight, bias)
        return output if a is None else output.addmm_(inputs @ a.T, b.T, alpha=scale)

    cached_pass = _current_pass.get()
    return cached_pass.output_of(weight, rows, compute) if cached_pass else compute(rows)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch 2.13 gives fp32 products to MKL. On AMD's processors oneDNN takes half as long, and less with few rows."""
    if weight.numel() >= LARGE_WEIGHT and torch.backends.mkl.is_available():
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)
