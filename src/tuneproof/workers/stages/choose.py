"""The choose stage: picks a sweep's winner on the validation split. It is never shown a test score."""

from itertools import chain
from statistics import fmean

from tuneproof.stages.receipts import require_intact
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.stage import ChooseStage
from tuneproof.tuning.sweeps import winner
from tuneproof.workers.contract import Outputs, Reporter


def run(stage: ChooseStage, progress: Reporter) -> Outputs:
    proved = [[folder for folder, when in seeds if not when.have_failed()] for seeds in stage.candidates]
    for folder in chain(*proved):
        require_intact(folder)
    scores = [[Scores.read(folder / SCORES).score for folder in seeds] for seeds in proved]
    if (chosen := winner(scores)) is None:
        progress.say("no candidate was proved")
    else:
        progress.say(f"candidate {chosen + 1} of {len(scores)} wins, with {fmean(scores[chosen]):.1%} on validation")
    return Outputs([], chosen=chosen)
