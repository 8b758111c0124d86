"""Linear layers, with and without LoRA, in fewer and faster operations. Only for fp32 on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tuneproof.workers.models import without_peft

FEW_ROWS = 16
"""The batch for which oneDNN is asked to lay out a weight."""

_packed: Any = WeakIdKeyDictionary()
_layers: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()


def pack(model: Any) -> None:
    """Keeps a second copy of the frozen weights, in the layout in which oneDNN multiplies them.

    With several threads, that nearly halves the products of a decoding step. With one it gains nothing.
    """
    if _applies(model) and torch.get_num_threads() > 1 and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in _linear_layers(model):
            if torch.backends.mkldnn.is_available() and (weight := layer.weight) not in _packed:
                _packed[weight] = weight._version, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), FEW_ROWS)


def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    version, packed = _packed.get(weight, (None, None))
    if version == weight._version:
        return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


def _adapted(
    rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor, scale: float
) -> tuple[Tensor, Any]:
    output = product(rows, weight, bias)
    return (output, None) if a is None else (output.addmm_(narrow := rows @ a.T, b.T, alpha=scale), narrow)


class _Adapted(torch.autograd.Function):
    """rows·Wᵀ + scale·rows·Aᵀ·Bᵀ, with W frozen. Both directions add the adapter's part in place."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor, scale: float
    ) -> Tensor:
        output, narrow = _adapted(rows, weight, bias, a, b, scale)
        context.save_for_backward(None if a is None else rows, narrow, weight, a, b)
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, narrow, weight, a, b = context.saved_tensors
        to_rows = gradient @ weight if context.needs_input_grad[0] else None
        if a is None:
            return to_rows, None, None, None, None, None
        to_narrow = (gradient @ b).mul_(context.scale)
        to_rows = to_rows if to_rows is None else to_rows.addmm_(to_narrow, a)
        return to_rows, None, None, to_narrow.T @ rows, (gradient.T @ narrow).mul_(context.scale), None


def _forward(terms: tuple[Any, ...], hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])
    output = _Adapted.apply(rows, *terms) if torch.is_grad_enabled() else _adapted(rows, *terms)[0]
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
def lean_layers(model: Any) -> Iterator[None]:
    """Only within it, so that the model's ordinary forward pass stays an independent check."""
    layers = [layer for layer in _linear_layers(model) if "forward" not in vars(layer)] if _applies(model) else []
    for layer in layers:
        if forward := _lean(layer):
            vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
