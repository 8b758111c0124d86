"""The images of one prompt. The vision tower is frozen, so what it makes of them is computed once and kept a while."""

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

KEPT = 64
PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


class PromptImages:
    def __init__(self, processor: Any, text: str, files: Sequence[Path], options: dict[str, Any]) -> None:
        known = processor.image_processor.to_dict()
        if unknown := sorted(options.keys() - known.keys()):
            raise InputError(
                f"image_options: the model's processor has no {unknown[0]!r}. {suggest(unknown[0], known)}"
            )
        self._processor, self._text, self._files, self._options = processor, text, files, options
        self.ids: list[int] = self._process()["input_ids"][0].tolist()
        """The prompt, with a placeholder for each of the images' tokens."""

    def inputs(self, model: Any, length: int) -> dict[str, Any]:
        """What the model takes beside the ids, for one sequence of that length that starts with this prompt."""
        inputs = dict(_encoded(self, without_peft(model)))
        for key in inputs.keys() & PER_TOKEN:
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
    """As a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
    with Image.open(file) as image:
        layer = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")


@lru_cache(maxsize=KEPT)
def _encoded(pictures: PromptImages, model: Any) -> dict[str, Any]:
    inputs = dict(pictures._process().to(model.device, model.dtype))
    del inputs["input_ids"], inputs["attention_mask"]
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        return inputs
    encode = model.base_model.get_image_features
    wanted = {key: inputs[key] for key in inspect.signature(encode).parameters if key in inputs}
    with evaluating(model), autocast(model):
        features = encode(**wanted, return_dict=True)
    # The grids stay, because some models number their positions by them.
    return {key: value for key, value in inputs.items() if "pixel" not in key} | {"mm_encoder_outputs": features}


def placeholder_ids(config: Any) -> list[int]:
    """Tokens that stand for an image. Sampled by chance, one would be taken for an image that is not there."""
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return [token for token in ids if token is not None]
