"""The gate stage: lets a GRPO run start only if the policy that it would start from earns some reward."""

from tuneproof.recipe.recipes import GateRecipe
from tuneproof.recipe.stage import OPEN, Job
from tuneproof.workers.engine import engine_for
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.trial import sample_groups


def run(job: Job[GateRecipe], progress: Reporter) -> Outputs:
    recipe, engine = job.recipe, engine_for(job)
    _, rewards = sample_groups(job, engine, recipe.prompts, recipe.group_size, recipe.temperature)
    # A reward that is no number is a fault for the proof to name, and no reason to skip.
    earned = sum(not reward <= 0 for reward in rewards)
    progress.say(f"{earned} of {len(rewards)} samples earned a reward" + ", so the run is skipped" * (not earned))
    return Outputs([], chosen=OPEN if earned else None)
