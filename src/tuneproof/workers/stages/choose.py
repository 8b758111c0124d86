"""The choose stage: picks a sweep's winner on the validation split. It is never shown a test score."""

from pathlib import Path

from tuneproof.stages.receipts import require_intact
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.stage import ChooseStage
from tuneproof.tuning.sweeps import winner
from tuneproof.workers.contract import Outputs, Reporter


def run(stage: ChooseStage, progress: Reporter) -> Outputs:
    scores = [None if when.have_failed() else _score(folder) for folder, when in stage.candidates]
    if (chosen := winner(scores)) is None:
        progress.say("no candidate was proved")
    else:
        progress.say(f"candidate {chosen + 1} of {len(scores)} wins, with {scores[chosen]:.1%} on validation")
    return Outputs([], chosen=chosen)


def _score(evaluation: Path) -> float:
    require_intact(evaluation)
    return Scores.read(evaluation / SCORES).score
