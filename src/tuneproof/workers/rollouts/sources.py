"""Reads what a stage puts to its model: the training prompts, labelled or not, and a prompted run's shots."""

import os
import random
from collections.abc import Sequence

from tuneproof.data.example import IMAGES, Example, LazyExamples
from tuneproof.data.references import read_prompts
from tuneproof.stages.recipes import Draw
from tuneproof.stages.stage import EvalStage, SamplingStage
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter, draw_shots, nearest_shots, with_images_in, without_the_item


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


def prompter_for(stage: SamplingStage) -> Prompter:
    recipe = stage.prompt or PromptRecipe()
    if not recipe.shots:
        return Prompter(recipe)
    examples = read_prompts(stage.inputs["shots"], stage.recipe.prompting.pools_references)
    images = stage.inputs["shots"] / IMAGES
    if recipe.shots.seed is None:
        return Prompter(recipe, nearest_shots(recipe.shots.count, examples, images))
    shots = draw_shots(recipe.shots, examples, images)
    # A teacher is asked training prompts, and so may be asked one of its shots.
    return Prompter(recipe, shots if isinstance(stage, EvalStage) else without_the_item(shots, examples))
