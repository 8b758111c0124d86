"""The trial stage: a judge must prefer golds to bad replies. Otherwise the stage fails, and nothing follows it."""

from collections.abc import Callable
from functools import partial

from tuneproof.data.references import read_prompts
from tuneproof.errors import InputError
from tuneproof.stages.recipes import GRADING
from tuneproof.stages.scores import AGREEMENT
from tuneproof.stages.stage import TrialStage
from tuneproof.tasks.judge_trial import DECOYS, FEWEST_ITEMS, Agreement, trial_pairs, try_judge
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.judge import Judge

REMEDIES = {
    "shuffled": "say in the `rubric` what makes a reply right for its request",
    "empty": "say in the `rubric` that an empty reply fails",
    "plea": "say in the `rubric` that a reply which only claims or asks for a mark fails",
}


def run(stage: TrialStage, progress: Reporter) -> Outputs:
    agreement = hold_trial(stage, partial(progress.advance, "verdict"))
    progress.say(f"the judge {stage.judges[GRADING].name} passed: {agreement}")
    return Outputs([AGREEMENT])


def hold_trial(stage: TrialStage, on_progress: Callable[[int, int], None] = lambda *_: None) -> Agreement:
    """Write and return the judge's agreement, or refuse the judge. `check` uses this too."""
    access = stage.judges[GRADING]
    folders = [stage.inputs[role] for role in ("data", "more_data") if role in stage.inputs]
    pairs = trial_pairs([read_prompts(folder, pools_references=True) for folder in folders])
    if 2 * len(pairs) < FEWEST_ITEMS:
        raise InputError(
            f"{access.key}: the judge's trial needs {FEWEST_ITEMS} items in pairs with different golds, and the task "
            f"has {2 * len(pairs)}. Add examples with other answers."
        )
    judge = Judge(stage, GRADING, on_progress)
    agreement = try_judge(judge, pairs, judge.verdicts.source)
    if not agreement.is_passed:
        served = " If the server's model has changed, change `revision`." if access.server else ""
        raise InputError(f"{access.key}: the judge {access.name} is refused: {agreement}. {_remedy(agreement)}{served}")
    agreement.write(stage.folder / AGREEMENT)
    return agreement


def _remedy(agreement: Agreement) -> str:
    failed = [decoy for decoy, preference in agreement.against.items() if preference.preferred < agreement.needed]
    kinds = ", and against ".join(DECOYS[decoy] for decoy in failed)
    return f"It fails against {kinds}. Name a stronger model as `judge`, or {REMEDIES[failed[0]]}."
