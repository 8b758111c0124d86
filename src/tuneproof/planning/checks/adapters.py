"""Checks, from the headers of their weights, that an imported adapter fits its base, for models.py.

No rule here may refuse a pair that would load, so each looks for one definite misfit. The worker finds the rest.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tuneproof.proof.audit import TOWER
from tuneproof.proof.weights import CONFIG, LORA_KEY, TENSORS
from tuneproof.runtime.model_files import TensorHeader, read_headers
from tuneproof.runtime.models import text_config
from tuneproof.storage import read_object

IN_A_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(?P<layer>\d+)\.(?P<part>.+)")
"""What comes before a layer's number depends on the class that loaded the model."""
READS_THE_STREAM = re.compile(r"(self_attn\.[qkv]|mlp\.(gate|up))_proj")
Place = tuple[int, str]


def misfit(adapter: Path, base: Path, has_weights: bool) -> str | None:
    """Say why the adapter cannot go on the base. Of one that is not downloaded yet, this sees the config."""
    try:
        adapted = _adapted(adapter)
    except (OSError, SafetensorError):  # Its audit rejects it.
        return None
    config = text_config(base)
    faults = list(_against_config(adapted, config))
    if has_weights and adapted:
        faults += _against_weights(adapted, read_object(adapter / CONFIG), config, read_headers(base))
    return next(iter(faults), None)


def _adapted(adapter: Path) -> dict[Place, list[int]]:
    """Return the numbers of outputs and inputs of each matrix that LoRA adapts in the language model's layers."""
    sides: dict[Place, dict[str, list[int]]] = defaultdict(dict)
    with safe_open(adapter / TENSORS, "numpy") as tensors:
        for key in filter(None, map(LORA_KEY.fullmatch, tensors.keys())):
            shape, place = tensors.get_slice(key[0]).get_shape(), IN_A_LAYER.search(key["module"])
            if place and len(shape) == 2 and not TOWER.search(key["module"]):
                sides[int(place["layer"]), place["part"]][key["side"]] = shape
    return {place: [both["B"][0], both["A"][1]] for place, both in sorted(sides.items()) if len(both) == 2}


def _depth(config: dict[str, Any]) -> int | None:
    is_counted_otherwise = "num_layers" in config or "decoder_layers" in config
    return None if is_counted_otherwise else config.get("num_hidden_layers") or config.get("n_layer")


def _against_config(adapted: dict[Place, list[int]], config: dict[str, Any]) -> Iterator[str]:
    width, depth = config.get("hidden_size"), _depth(config)
    for (layer, part), (_, inputs) in adapted.items():
        if width and READS_THE_STREAM.fullmatch(part) and inputs != width:
            yield f"it was made for a width of {inputs}, and the model has {width}"
        if depth and layer >= depth:
            yield f"it was made for at least {max(adapted)[0] + 1} layers, and the model has {depth}"


def _against_weights(
    adapted: dict[Place, list[int]], lora: dict[str, Any], config: dict[str, Any], tensors: dict[str, TensorHeader]
) -> Iterator[str]:
    shapes: dict[Place, list[list[int]]] = defaultdict(list)
    for name, tensor in tensors.items():
        if (place := IN_A_LAYER.search(name.removesuffix(".weight"))) and not TOWER.search(name):
            shapes[int(place["layer"]), place["part"]].append(tensor.shape)
    for (layer, part), shape in adapted.items():
        # GPT-2 stores its matrices transposed.
        if (stored := shapes.get((layer, part))) and sorted(shape) not in map(sorted, stored):
            yield f"its {part} in layer {layer} is {shape}, and the model's is {stored[0]}"
    words = {word for _, part in shapes for word in part.split(".")}
    if words and words.isdisjoint(part.rpartition(".")[2] for _, part in adapted):
        yield f"the model has none of the layers that it adapts, such as {min(adapted)[1]}"
    (last, part), depth, targets = max(adapted), _depth(config), lora.get("target_modules")
    adapts_every_layer = isinstance(targets, list) and part.rpartition(".")[2] in targets
    is_narrowed = lora.get("layers_to_transform") is not None or lora.get("exclude_modules")
    if depth and last < depth - 1 and (depth - 1, part) in shapes and adapts_every_layer and not is_narrowed:
        yield f"it was made for {last + 1} layers, and the model has {depth}"
