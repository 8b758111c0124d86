"""Finds the shorter trainings whose checkpoints a training can go on from, for racing.py.

A training at a constant rate is, step for step, the start of any longer one that holds its rate as long. So to go on
from its checkpoint only saves time: the recipe and the adapter are those of a training from the first step.
"""

from tuneproof.methods.spec import decaying_steps
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.stages.stage import TrainStage
from tuneproof.stages.store import Store


def continuing(train: TrainStage, store: Store, may_be_continued: bool) -> TrainStage:
    """Return the stage with the trainings that it starts like. Those that keep a checkpoint have 2^n steps."""
    recipe, settings = train.recipe, train.recipe.settings
    if settings.schedule not in ("constant", "wsd") or _depends_on_its_length(recipe):
        return train
    decaying = decaying_steps(settings.steps, settings.warmup_steps) if settings.schedule == "wsd" else 1
    lengths = [2**power for power in reversed(range((settings.steps - decaying).bit_length()))]
    shorter = [recipe.replace(settings=settings.replace(steps=steps, schedule="constant")) for steps in lengths]
    return train.replace(
        shorter=tuple(store.place(recipe.kind, train.label, each.fingerprint) for each in shorter),
        keeps_checkpoint=may_be_continued and settings.schedule == "constant",
    )


def _depends_on_its_length(recipe: TrainRecipe) -> bool:
    """Snapshots and spare prompts are laid out over all steps, and a reward for trl is told `max_steps`."""
    is_told = any(part.scorer.reward_input for part in recipe.components.values())
    return bool(recipe.validation) or recipe.settings.most_draws > 1 or is_told
