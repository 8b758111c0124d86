"""The prove stage judges a training's evidence. If no claim fails, it reloads the adapter and judges again."""

from tuneproof.proof.evidence import reload_path
from tuneproof.proof.verdict import RELOAD_DIGEST, VERDICT, judged, reason
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import ProveRecipe
from tuneproof.stages.verification import verify_training
from tuneproof.storage import file_digest, write_atomically
from tuneproof.workers.contract import Outputs, Reporter


def run(job: Job[ProveRecipe], progress: Reporter) -> Outputs:
    recipe, training = job.recipe, job.inputs["subject"]
    reload = reload_path(training, recipe.engine)
    verdict = verify_training(training, recipe.thresholds, reload)
    if not verdict.reasons and not reload.exists():
        from tuneproof.workers.rollouts.engine import open_engine  # Judging stored evidence again needs no torch.

        if measured := open_engine(job.files["model"], recipe.runtime, training).reload:
            measured.write(reload)
        verdict = verify_training(training, recipe.thresholds, reload)
    if verdict.outcome == "cannot tell":
        open_claims = ", ".join(claim.name for claim in verdict.claims if claim.status == "cannot tell")
        message = f"the trainer left no evidence for: {open_claims}"
        verdict = verdict.plus(judged("evidence", message, [reason("evidence_missing", message)]))
    verdict.write(job.folder / VERDICT)
    # The training's receipt came before the probe, so it is this stage's receipt that vouches for it.
    write_atomically(job.folder / RELOAD_DIGEST, file_digest(reload) if reload.exists() else "")
    progress.say(f"rejected. {verdict.reasons[0]}" if verdict.reasons else f"proved: {verdict.claims[0].measured}")
    return Outputs([VERDICT, RELOAD_DIGEST], rejected=verdict.outcome != "proved")
