"""The choose stage: picks a sweep's winner on the validation split. It is never shown a test score."""

from statistics import fmean

from tuneproof.proof.scores import SCORES, Scores
from tuneproof.recipe.integrity import require_intact
from tuneproof.recipe.recipes import ChooseRecipe
from tuneproof.recipe.stage import Job
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter


def run(job: Job[ChooseRecipe], progress: Reporter) -> Outputs:
    """Most proved seeds first, then the best mean score, then the first listed."""
    merits = {}
    for index, seeds in enumerate(job.trials):
        proved = [folder for folder, when in seeds if not when.have_failed()]
        for folder in proved:
            require_intact(folder)
        if proved:
            merits[index] = len(proved), fmean(Scores.read(folder / SCORES).mean for folder in proved)
    if not merits:
        progress.say("no candidate was proved")
        return Outputs([])
    chosen = max(merits, key=merits.__getitem__)
    progress.say(f"candidate {chosen + 1} of {len(job.trials)} wins, with {merits[chosen][1]:.1%} on validation")
    return Outputs([], chosen=chosen)
