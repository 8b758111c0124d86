"""A prompt's images as model inputs. The vision tower is frozen, so their features are computed once and cached."""

import copy
import inspect
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from tuneproof.errors import InputError, suggest
from tuneproof.workers.models.loading import autocast, evaluating, without_peft

CACHED_PROMPTS = 64
PER_TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids")


class PromptImages:
    def __init__(self, processor: Any, text: str, files: Sequence[Path], options: dict[str, Any]) -> None:
        known = processor.image_processor.to_dict()
        if unknown := sorted(options.keys() - known.keys()):
            name = unknown[0]
            raise InputError(f"image_options: the model's processor has no {name!r}. {suggest(name, known)}")
        self._processor, self._text, self._files, self._options = processor, text, files, options
        self.ids: list[int] = self._process()["input_ids"][0].tolist()
        """The prompt's ids, with a placeholder for each of the images' tokens."""

    def inputs(self, model: Any, length: int) -> dict[str, Any]:
        """Return what the model takes beside the ids, for one sequence of that length that starts with this prompt."""
        inputs = dict(_encoded(self, without_peft(model)))
        for key in inputs.keys() & PER_TOKEN_INPUTS:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, length - inputs[key].shape[1]))
        if "mm_encoder_outputs" in inputs:  # `generate` changes it in place.
            inputs["mm_encoder_outputs"] = {"image": copy.copy(inputs["mm_encoder_outputs"])}
        return inputs

    def _process(self) -> Any:
        images = list(map(_upright, self._files))
        return self._processor(
            text=[self._text], images=[images], add_special_tokens=False, return_tensors="pt", **self._options
        )


def _upright(file: Path) -> Image.Image:
    """Return the image as a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
    with Image.open(file) as image:
        layer = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")


@lru_cache(maxsize=CACHED_PROMPTS)
def _encoded(images: PromptImages, model: Any) -> dict[str, Any]:
    inputs = dict(images._process().to(model.device, model.dtype))
    del inputs["input_ids"], inputs["attention_mask"]
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        return inputs
    encode = model.base_model.get_image_features
    arguments = {key: inputs[key] for key in inspect.signature(encode).parameters if key in inputs}
    with evaluating(model), autocast(model):
        features = encode(**arguments, return_dict=True)
    # The grids stay, because some models number their positions by them.
    return {key: value for key, value in inputs.items() if "pixel" not in key} | {"mm_encoder_outputs": features}


def placeholder_ids(config: Any) -> list[int]:
    """Return the tokens that stand for an image. Sampled by chance, one would be taken for a missing image."""
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return [token for token in ids if token is not None]
