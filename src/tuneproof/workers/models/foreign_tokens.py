"""Gives an adapter that was made elsewhere the tokenizer, chat template and embeddings that it was saved with."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import AutoTokenizer, GenerationConfig

from tuneproof.errors import InputError
from tuneproof.proof.weights import TENSORS
from tuneproof.runtime.chat_templates import template_source
from tuneproof.workers.models.rendering import Renderer

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
SAVE_EMBEDDINGS = "Save it with `save_embedding_layers=True`, or train it with both layers in `modules_to_save`."


def own_renderer(base: Renderer, config: Any, folders: list[Path]) -> Renderer:
    """Return a renderer with what the first of the `folders` to have it has, and otherwise with the base model's."""
    tokenizer, processor, models_template = base.tokenizer, base.processor, base.tokenizer.chat_template
    if saved := _first_with(folders, *VOCABULARIES):
        try:
            tokenizer = AutoTokenizer.from_pretrained(saved, config=config, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise InputError(f"the tokenizer in {saved} does not load ({error}). Save it again.") from None
    if tokenizer is base.tokenizer or not tokenizer.chat_template:
        tokenizer.chat_template = next(filter(None, map(template_source, folders)), models_template)
    if processor:
        processor.tokenizer = tokenizer
        if tokenizer.chat_template != models_template:
            processor.chat_template = tokenizer.chat_template
    decoding = _first_with(folders, "generation_config.json")
    stops = GenerationConfig.from_pretrained(decoding).eos_token_id if decoding else None
    stops = stops if isinstance(stops, list) else [stops]
    renderer = Renderer(tokenizer, [*stops, *base.stop_ids], processor)
    if tokenizer.pad_token is None:
        tokenizer.pad_token_id = renderer.stop_ids[0]
    return renderer


def _first_with(folders: list[Path], *names: str) -> Path | None:
    return next((folder for folder in folders if any((folder / name).is_file() for name in names)), None)


def fit_embeddings(model: Any, adapter: Path, base: Any, own: Any) -> None:
    """Resize the model's embeddings to those in the adapter, unless that leaves a row at random or without a token.

    `base` and `own` are the model's tokenizer and the adapter's, which are the same object if the adapter has none.
    """
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    rows, saved = len(layers[0].weight), [_saved_rows(model, adapter, layer) for layer in layers]
    wanted = max(filter(None, saved), default=rows)
    if len(own) > max(len(base), wanted):
        added = len(own) - len(base)
        raise InputError(f"its tokenizer adds {added} tokens, for which it has no embeddings. {SAVE_EMBEDDINGS}")
    if wanted > rows and None in saved:
        lacking = "input" if saved[0] is None else "output"
        raise InputError(f"it adds {wanted - rows} tokens, but has no {lacking} embeddings for them. {SAVE_EMBEDDINGS}")
    if wanted > rows and own is base:
        raise InputError(f"it adds {wanted - rows} tokens, but has no tokenizer that knows them. Save that beside it.")
    if wanted != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)


def _saved_rows(model: Any, adapter: Path, layer: Any) -> int | None:
    """Return the number of rows with which the adapter replaces a layer's weight, or None if it does not."""
    name = next(name for name, module in model.named_modules() if module is layer).rpartition(".")[2]
    with safe_open(adapter / TENSORS, "pt") as tensors:
        keys = [key for key in tensors.keys() if key.endswith((f".{name}.weight", f".{name}.base_layer.weight"))]  # noqa: SIM118
        return tensors.get_slice(keys[0]).get_shape()[0] if keys else None
