"""Reads a prompted run's shots, for the stages that score it or that it teaches in."""

from tuneproof.data.example import IMAGES
from tuneproof.data.references import read_prompts
from tuneproof.stages.stage import EvalStage, SamplingStage
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter, draw_shots, nearest_shots, without_the_item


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
