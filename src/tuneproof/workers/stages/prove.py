"""The prove stage judges a training's evidence. If no claim fails, it reloads the adapter and judges again."""

from tuneproof.proof.evidence import reload_path
from tuneproof.proof.verdict import RELOAD_DIGEST, VERDICT, Claim, judged, reason
from tuneproof.stages.stage import ProveStage
from tuneproof.stages.verification import verify_training
from tuneproof.storage import file_digest, write_atomically
from tuneproof.workers.contract import Outputs, Reporter


def run(stage: ProveStage, progress: Reporter) -> Outputs:
    recipe, training = stage.recipe, stage.inputs["subject"]
    reload = reload_path(training, recipe.engine)
    verdict = verify_training(training, recipe.thresholds, reload)
    if not verdict.reasons and not reload.exists():
        from tuneproof.workers.rollouts.engine import open_engine  # Judging stored evidence again needs no torch.

        if measured := open_engine(stage).reload:
            measured.write(reload)
        verdict = verify_training(training, recipe.thresholds, reload)
    if verdict.outcome == "cannot tell":
        verdict = verdict.plus(_unproved([claim for claim in verdict.claims if claim.status == "cannot tell"]))
    verdict.write(stage.folder / VERDICT)
    # The training's receipt came before the probe, so it is this stage's receipt that vouches for it.
    write_atomically(stage.folder / RELOAD_DIGEST, file_digest(reload) if reload.exists() else "")
    progress.say(f"rejected. {verdict.reasons[0]}" if verdict.reasons else f"proved: {verdict.claims[0].measured}")
    return Outputs([VERDICT, RELOAD_DIGEST], rejected=verdict.outcome != "proved")


def _unproved(open_claims: list[Claim]) -> Claim:
    """A pipeline scores only what is proved, so a claim that stays open rejects the run."""
    names = ", ".join(claim.name for claim in open_claims)
    if all(claim.values for claim in open_claims):
        code, message = "inconclusive", f"training moved the model too little to tell from rounding, for: {names}"
    else:
        code, message = "evidence_missing", f"the trainer left no evidence for: {names}"
    return judged("evidence", message, [reason(code, message)])
