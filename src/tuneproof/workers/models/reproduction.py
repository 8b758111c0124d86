"""Holds every process that loads a proved adapter to that adapter's probe, and keeps the result for the run's record.

The proof vouches for one process's load. A later evaluation, a gate, a teacher, a child run or an export loads the
adapter again, perhaps with other code or other libraries, and can drop it without an error.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from tuneproof.proof.evidence import EVIDENCE, Evidence
from tuneproof.proof.loading import loaded_model_is_the_trained_one
from tuneproof.proof.verdict import Claim
from tuneproof.stages.scores import REPRODUCTIONS, Reproductions
from tuneproof.stages.stage import SamplingStage
from tuneproof.workers.models.log_probs import probe_rows
from tuneproof.workers.models.rows import TokenRow

TakeProbe = Callable[[Sequence[TokenRow], bool], list[float]]
"""Given rows, and whether their trainer used the token tree, this returns the loaded model's log-probs of them."""


class NotReproduced(Exception):
    """A fault of the process and not of the run, so the stage gets no receipt, and is tried again."""


def probe_claim(training: Path, take_probe: TakeProbe) -> Claim:
    """Judge a model that should carry the adapter of `training`. The evaluation engine has `reload_claim`."""
    evidence = Evidence.read(training / EVIDENCE)
    rows = probe_rows(evidence.probe.sequences, evidence.probe.scored)
    return loaded_model_is_the_trained_one(evidence, take_probe(rows, evidence.probe.on_tree))


def require_reproduced(training: Path, claim: Claim, is_scored: bool = False) -> None:
    """Raise if the claim fails. In bf16 it can stay open, which is not enough for a model that gets a score."""
    if claim.reasons or (is_scored and claim.status != "holds"):
        why = "; ".join(f"{reason.code}: {reason.message}" for reason in claim.reasons) or claim.measured
        raise NotReproduced(f"the adapter in {training} was proved, but does not reproduce its probe here. {why}")


def record_reproduction(stage: SamplingStage, role: str, claim: Claim) -> None:
    """Require the claim on the stage's input in that role, and add it to the stage's REPRODUCTIONS."""
    require_reproduced(stage.inputs[role], claim, is_scored=stage.recipe.kind == "eval")
    earlier = Reproductions.read(path).claims if (path := stage.folder / REPRODUCTIONS).exists() else {}
    Reproductions(claims=earlier | {role: claim}).write(path)
