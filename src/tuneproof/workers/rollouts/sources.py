"""Reads the training prompts that a stage puts to its model, labelled or not."""

import os
import random
from collections.abc import Sequence

from tuneproof.data.example import IMAGES, Example, LazyExamples, with_images_in
from tuneproof.data.references import read_prompts
from tuneproof.stages.recipes import Draw
from tuneproof.stages.stage import SamplingStage


def training_prompts(stage: SamplingStage) -> tuple[Sequence[Example], int]:
    """Return the prompts, and how many of them are labelled. Those come first."""
    data, pools = stage.inputs["data"], stage.recipe.prompting.pools_references
    first, folder = read_prompts(data, pools), stage.inputs.get("unlabelled")
    if folder is None or folder == data:
        return first, 0 if folder else len(first)
    # Images are looked up in the folder of the data. Demonstrations are stored, so the way from there is relative.
    others, images, labelled = read_prompts(folder, pools), os.path.relpath(folder / IMAGES, data / IMAGES), len(first)

    def example(index: int) -> Example:
        return first[index] if index < labelled else with_images_in(images, others[index - labelled])

    return LazyExamples(lambda: labelled + len(others), example), labelled


def drawn(draw: Draw | None, size: int) -> Sequence[int]:
    """Return the indices of a draw from `size` prompts. After the last prompt, it goes on with the first."""
    if draw is None:
        return range(size)
    order = random.Random(draw.seed).sample(range(size), size)
    return [order[place % size] for place in range(draw.skipped, draw.skipped + draw.count)]
