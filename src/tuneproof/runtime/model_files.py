"""Finds what is wrong with a model's files, from config.json and the headers of the weights, without transformers.

Planning calls this, and a worker calls it again with its own transformers at hand. No rule here may refuse a healthy
model of any family, so each looks for one definite fault. `load_whole` in the worker finds the rest as it loads.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from tuneproof.errors import InputError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MXFP4 = "mxfp4"
"""gpt-oss is published in this quantization alone. It is loaded dequantised."""
SAVE_AGAIN = "Download it again, or save the whole, unwrapped model with `save_pretrained`."
FLOATS = ("F64", "F32", "F16", "BF16")
EMBEDDINGS = re.compile(r"(?P<decoder>(?:.+\.)?)(?:embed_tokens|wte)\.weight")
DECODER = re.compile(r"(model\.|transformer\.)?(decoder\.|language_model\.(model\.)?)?")
"""A model for text alone keeps embeddings of those names in one of these places, or under the name of its type."""
WRAPPERS = re.compile(r"(?:^|\.)(_orig_mod|_\w+_wrapped_module|module|base_model|base_layer)\.")
"""torch.compile, FSDP, activation checkpointing, DDP and peft put these into the names of a model's tensors."""
PROJECTION = re.compile(r"(self_attn\.[qo]|mlp\.(gate|up|gate_up|down))_proj\.weight")


class TensorHeader(NamedTuple):
    shape: list[int]
    dtype: str


def check_model_files(folder: Path, name: str, weights: bool = True, generates: bool = True) -> None:
    """Raise an InputError that starts with `name` if the model cannot be loaded as it is.

    Without `weights`, only the config is checked. A model that is not said to generate is a classifier.
    """
    versions = tuple((file.name, file.stat().st_mtime_ns) for file in folder.glob("*") if file.is_file())
    if fault := _first_fault(folder, versions, weights, generates):
        raise InputError(f"{name}: {fault}")


@cache
def _first_fault(folder: Path, versions: object, weights: bool, generates: bool) -> str | None:
    """Every stage asks, and a large model has many tensors. So the answer is kept until `versions` changes."""
    try:
        config = _read_json(folder / "config.json")
        in_weights = _faults_of_weights(folder, config, generates) if weights else ()
        return next(chain(_faults_of_config(config, generates), in_weights), None)
    except InputError as error:
        return str(error)


def stored_quantization(config: dict[str, Any]) -> str | None:
    """Return the method by which the checkpoint was quantised, if it was."""
    for part in (config, config.get("text_config") or {}):
        if isinstance(settings := part.get("quantization_config") or part.get("quantization"), dict):
            return settings.get("quant_method") or "an unnamed method"
    return None


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file.name} cannot be read ({error}). {SAVE_AGAIN}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file.name} holds no JSON object. {SAVE_AGAIN}")
    return content


def _faults_of_config(config: dict[str, Any], generates: bool) -> Iterator[str]:
    if (method := stored_quantization(config)) not in (None, MXFP4):
        yield (
            f"its weights are already quantised, with {method}. "
            'Name the unquantised model; to save memory, set `quantization = "nf4"`.'
        )
    kind = config.get("model_type")
    if not isinstance(kind, str):
        yield f"config.json has no `model_type`. {SAVE_AGAIN}"
        return
    package = find_spec("transformers")
    known = model_types(Path(package.origin).parent) if package and package.origin else None
    if not known or kind in (known.generating if generates else known.all):
        return
    if config.get("auto_map"):
        yield (
            f"its type {kind!r} needs the model's own code (`auto_map` in config.json), which tuneproof never runs. "
            "Choose a model that transformers has built in."
        )
    elif kind in known.all:
        yield f"its type {kind!r} is no causal language model. Choose one that is."
    else:
        yield f"transformers does not know its model type {kind!r}. Correct config.json, or choose another model."


class ModelTypes(NamedTuple):
    all: set[str]
    generating: set[str]


@cache
def model_types(transformers: Path) -> ModelTypes | None:
    """Read the tables of the transformers that is installed in this folder. Importing them would take seconds."""
    source = (transformers / "models" / "auto" / "modeling_auto.py").read_text(encoding="utf-8")
    tables = {
        name: set(re.findall(r'\(\s*"([\w.-]+)",', entries))
        for name, entries in re.findall(r"^MODEL_(\w*?)_?MAPPING_NAMES = (.*?)^\)", source, re.MULTILINE | re.DOTALL)
    }
    if not (tables.get("FOR_CAUSAL_LM") and tables.get("FOR_IMAGE_TEXT_TO_TEXT")):  # Another version, another layout.
        return None
    return ModelTypes(set().union(*tables.values()), tables["FOR_CAUSAL_LM"] | tables["FOR_IMAGE_TEXT_TO_TEXT"])


def read_headers(folder: Path) -> dict[str, TensorHeader]:
    """Return the tensors of the files that transformers would load."""
    files = [WEIGHTS]
    if not (folder / WEIGHTS).exists():
        if not (folder / INDEX).exists():
            raise InputError(f"it has neither {WEIGHTS} nor {INDEX}, which lists the shards. {SAVE_AGAIN}")
        files = sorted(set(_read_json(folder / INDEX).get("weight_map", {}).values()))
    if missing := [file for file in files if not (folder / file).exists()]:
        raise InputError(f"{len(missing)} of its {len(files)} shards are missing, first {missing[0]}. {SAVE_AGAIN}")
    headers = {}
    for file in files:
        try:
            with safe_open(folder / file, "numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    tensor = tensors.get_slice(name)
                    headers[name] = TensorHeader(tensor.get_shape(), tensor.get_dtype())
        except (OSError, SafetensorError) as error:
            why = f"{file} is truncated or damaged, or is only a Git LFS pointer ({error})"
            raise InputError(f"{why}. {SAVE_AGAIN}") from None
    return headers


def embedding_rows(folder: Path) -> int | None:
    """Count the tokens that the model has embeddings for. Some families have a few more than config.json gives."""
    config = _read_json(folder / "config.json")
    stated = (config.get("text_config") or config).get("vocab_size")
    try:
        tensors = read_headers(folder)
    except InputError:  # The weights are not downloaded yet.
        return stated
    return stated and max([stated, *(tensors[name].shape[0] for name in filter(EMBEDDINGS.fullmatch, tensors))])


def _faults_of_weights(folder: Path, config: dict[str, Any], generates: bool) -> Iterator[str]:
    if (folder / "adapter_config.json").exists():
        yield (
            "an adapter lies beside its weights, and transformers would load that too. "
            "Move adapter_config.json and its weights out of the folder, or merge the adapter into the model."
        )
    tensors = read_headers(folder)
    for name in tensors:
        if wrapper := WRAPPERS.search(name):
            yield f"its tensors have the wrong keys: {name} has {wrapper[1]!r} in its name. {SAVE_AGAIN}"
            return
    if generates:
        yield from (f"{fault}. {SAVE_AGAIN}" for fault in faults_of_decoder(config, tensors))


def faults_of_decoder(config: dict[str, Any], tensors: dict[str, TensorHeader]) -> Iterator[str]:
    """Compare the tensors with the config, as far as they have the names that most families use."""
    text = config.get("text_config") or config
    vocabulary, width = text.get("vocab_size"), text.get("hidden_size") or text.get("n_embd")
    embeddings = list(filter(None, map(EMBEDDINGS.fullmatch, tensors)))
    if not embeddings and vocabulary:
        others = [name for name, tensor in tensors.items() if vocabulary in tensor.shape]
        is_tied = config.get("tie_word_embeddings", True)
        if not others or (not is_tied and others == ["lm_head.weight"] and any(map(PROJECTION.search, tensors))):
            yield f"its weights have no embeddings for the {vocabulary} tokens that config.json gives"
    if len(embeddings) != 1 or config.get("is_encoder_decoder"):
        return
    name, decoder = embeddings[0][0], embeddings[0]["decoder"]
    has_parts = text is not config or any(isinstance(part, dict) and "model_type" in part for part in config.values())
    if not has_parts and not DECODER.fullmatch(decoder.removeprefix(f"{config['model_type']}.")):
        yield f"its tensors have the wrong keys: transformers looks for no embeddings at {name}"
    shape = tensors[name].shape
    spare_rows = math.inf if has_parts else 1  # Some families add one for padding, or several for images.
    if vocabulary and not (shape and 0 <= shape[0] - vocabulary <= spare_rows):
        yield f"{name} is {shape}, but config.json gives a `vocab_size` of {vocabulary}"
    ties = [part["tie_word_embeddings"] for part in (config, text) if "tie_word_embeddings" in part]
    has_head = any("head" in other or vocabulary in tensor.shape for other, tensor in tensors.items() if other != name)
    if ties and not any(ties) and not has_head:
        yield "its weights have no head (lm_head.weight), and config.json does not tie the head to the embeddings"

    layers: dict[int, dict[str, TensorHeader]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if place := re.fullmatch(rf"{re.escape(decoder)}(?:layers|h)\.(\d+)\.(.+)", name):
            layers[int(place[1])][place[2]] = tensor
    if layers:
        yield from _faults_of_depth(text, set(layers))
        yield from _faults_of_layers(text, width, layers)


def _faults_of_depth(text: dict[str, Any], stored: set[int]) -> Iterator[str]:
    depth = text.get("num_layers") or text.get("num_hidden_layers") or text.get("n_layer")
    is_counted_otherwise = "decoder_layers" in text or "mlp" in (text.get("layer_types") or ())
    if not isinstance(depth, int) or is_counted_otherwise:
        return
    if missing := set(range(depth)) - stored:
        yield f"its weights lack {len(missing)} of the {depth} layers in config.json, first layer {min(missing)}"
    # Layers that predict further tokens may follow the last one. transformers leaves them out.
    if len(stored) > depth and not any("nextn" in key or "mtp" in key for key in text):
        yield f"its weights have {len(stored)} layers, but config.json gives {depth}"


def _faults_of_layers(
    text: dict[str, Any], width: int | None, layers: dict[int, dict[str, TensorHeader]]
) -> Iterator[str]:
    inner_widths = set()
    for index, layer in sorted(layers.items()):
        blocks = {name.partition(".")[0] for name in layer}
        for fuller in (other for other in layers.values() if other.keys() > layer.keys()):
            lacked = [name for name in fuller.keys() - layer.keys() if name.partition(".")[0] in blocks]
            if projections := list(filter(PROJECTION.fullmatch, lacked)):
                yield f"layer {index} lacks {min(projections)}, which other layers have"
        for name in filter(PROJECTION.fullmatch, layer):
            shape, dtype = layer[name]
            if dtype not in FLOATS:
                yield f"{name} in layer {index} is already quantised, to {dtype}, though config.json does not say so"
            if width and width not in shape:
                yield f"{name} in layer {index} is {shape}, but config.json gives a `hidden_size` of {width}"
            if name == "mlp.down_proj.weight":
                inner_widths.update(shape)
    # Layers may differ in width, and a family may have further keys from which it works the width out.
    stated = [value for key, value in text.items() if "intermediate_size" in key or "ff" in key.split("_")]
    inner = text.get("intermediate_size")
    if inner_widths and stated == [inner] and isinstance(inner, int) and inner not in inner_widths:
        yield f"no layer's mlp.down_proj.weight has the `intermediate_size` of {inner} that config.json gives"
