"""Judges a snapshot as the proof would, and scores it as the eval stage would.

validation.py imports this by name, so that the code of the proof and of the evaluation is in no trainer's identity.
"""

from collections.abc import Sequence

from tuneproof.methods.registry import METHODS
from tuneproof.proof.claims import judge
from tuneproof.proof.evidence import Evidence, Step
from tuneproof.proof.thresholds import Thresholds
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.stage import EvalStage
from tuneproof.workers.contract import Reporter
from tuneproof.workers.rollouts.engine import VllmEngine, close_engine, open_engine
from tuneproof.workers.stages.evaluate import PromptTooLong, evaluate

NOT_LOADED_AS_TRAINED = ("adapter_unreadable", "prompt_mismatch", "probe_mismatch", "files_altered")
"""With these reasons, a score would be another model's. A snapshot that has merely not moved yet gets its score."""


def score_and_judge(
    stage: EvalStage, progress: Reporter, evidence: Evidence, steps: Sequence[Step]
) -> tuple[float | None, bool]:
    """Return the score of the stage's subject, if it can have one, and whether the proof would accept it."""
    try:
        engine, method = open_engine(stage), METHODS[evidence.request.method]
        verdict = judge(evidence, steps, engine.reload, Thresholds(), method.check_signal, method.can_sample)
        if fault := next((reason for reason in verdict.reasons if reason.code in NOT_LOADED_AS_TRAINED), None):
            progress.say(f"no score. {fault.code}: {fault.message}")
            return None, False
        try:
            evaluate(stage, engine, evidence.adapter, progress)
        except PromptTooLong:
            if not (isinstance(engine, VllmEngine) and engine.sampler.work.trains):
                raise
            close_engine()  # It shared the card with the trainer, so one of its own may have a longer context.
            evaluate(stage, open_engine(stage), evidence.adapter, progress)
    finally:
        close_engine(keeps_vllm=True)  # The training closes it after the last snapshot.
    return Scores.read(stage.folder / SCORES).score, verdict.outcome == "proved"
