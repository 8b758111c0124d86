"""Opens a scorer of a stage's recipe. Evaluations and the trainers of every backend all come through here."""

from contextlib import AbstractContextManager, nullcontext

from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.stage import ScoringStage
from tuneproof.tasks.contract import Scorer
from tuneproof.tasks.scoring import open_scorer


def open_stage_scorer(stage: ScoringStage, scorer: CodeRecipe, role: str) -> AbstractContextManager[Scorer]:
    """Open a built-in grader, the user's code or a judge. `role` is the one that a judge has here."""
    if not scorer.judge:
        return open_scorer(stage.locate(scorer), stage.time_limit)
    from tuneproof.workers.rollouts.judge import open_judge  # A baseline needs torch only for this.

    return nullcontext(open_judge(stage, role))
