"""Linear layers, with and without LoRA, in fewer and faster operations. Only for fp32 on a CPU."""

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
from tuneproof.workers.token_tree.activations import Visit

FEW_ROWS, WIDE = 160, 16_384

_layers: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()
_visit: ContextVar[Visit | None] = ContextVar("visit", default=None)


def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With few rows, MKL makes poor use of a second thread and of a weight as wide as the vocabulary."""
    threads = torch.get_num_threads()
    if len(rows) <= FEW_ROWS and len(weight) >= WIDE and torch.backends.mkl.is_available():
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    if len(rows) > FEW_ROWS or threads == 1 or len(weight) % threads or not weight.is_contiguous():
        return nn.functional.linear(rows, weight, bias)
    parts = torch.bmm(rows.expand(threads, -1, -1), weight.view(threads, -1, weight.shape[1]).transpose(1, 2))
    output = parts.transpose(0, 1).reshape(len(rows), -1)
    return output if bias is None else output.add_(bias)


def _adapted(rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor, scale: float) -> Tensor:
    def compute(own: Tensor) -> Tensor:
        output = product(own, weight, bias)
        return output if a is None else output.addmm_(own @ a.T, b.T, alpha=scale)

    return visit.product(weight, rows, compute) if (visit := _visit.get()) else compute(rows)


class _Adapted(torch.autograd.Function):
    """rows·Wᵀ + scale·rows·Aᵀ·Bᵀ, with W frozen. Both directions add the adapter's part in place."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor, scale: float
    ) -> Tensor:
        context.save_for_backward(None if a is None else rows, weight, a, b)
        context.scale = scale
        return _adapted(rows, weight, bias, a, b, scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b = context.saved_tensors
        to_rows = gradient @ weight if context.needs_input_grad[0] else None
        if a is None:
            return to_rows, None, None, None, None, None
        to_narrow = (gradient @ b).mul_(context.scale)
        to_rows = to_rows if to_rows is None else to_rows.addmm_(to_narrow, a)
        return to_rows, None, None, to_narrow.T @ rows, gradient.T @ (rows @ a.T).mul_(context.scale), None


def _forward(terms: tuple[Any, ...], hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])
    output = _Adapted.apply(rows, *terms) if torch.is_grad_enabled() else _adapted(rows, *terms)
    return output.view(*hidden.shape[:-1], -1)


def _lean(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """None for a layer that does anything but the plain sum, or whose own weights are being trained."""
    base, adapter = getattr(layer, "base_layer", layer), (None, None, 0.0)
    if base is not layer and not (layer.disable_adapters or layer.merged):
        name, *others = layer.active_adapters
        if others or layer.lora_variant or name not in layer.lora_A or layer.lora_A[name].weight.dtype != torch.float32:
            return None
        adapter = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
    return None if base.weight.requires_grad else partial(_forward, (base.weight, base.bias, *adapter))


def _applies(model: Any) -> bool:
    weight = model.get_input_embeddings().weight
    return bool(weight.is_cpu and weight.dtype == torch.float32)


def _linear_layers(model: Any) -> list[Any]:
    """Listed once for each wrapping of a model, because walking its modules takes as long as a decoding step."""
    if model not in _layers:
        found, waiting = [], list(without_peft(model).children())
        while waiting:
            if type(getattr(module := waiting.pop(), "base_layer", module)) is nn.Linear:
                found += [module] if type(module) in (nn.Linear, lora.Linear) else []
            else:
                waiting += module.children()
        _layers[model] = found
    return _layers[model]


@contextmanager
def lean_layers(model: Any, visit: Visit | None = None) -> Iterator[None]:
    """Only within it, so that the model's ordinary forward pass stays an independent check."""
    layers = [layer for layer in _linear_layers(model) if "forward" not in vars(layer)] if _applies(model) else []
    for layer in layers:
        if forward := _lean(layer):
            vars(layer)["forward"] = forward
    token = _visit.set(visit)
    try:
        yield
    finally:
        _visit.reset(token)
        for layer in layers:
            vars(layer).pop("forward", None)
