"""Judges a train stage from the files in its folder, for the prove stage and `verify`. It needs no torch or model."""

import json
from pathlib import Path

from tuneproof.methods.registry import METHODS
from tuneproof.proof.claims import judge
from tuneproof.proof.evidence import ADAPTER, EVENTS, EVIDENCE, Evidence, Reload, read_steps, reload_path
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import RELOAD_DIGEST, Claim, Verdict, judged, reason
from tuneproof.proof.weights import adapter_digest
from tuneproof.stages.receipts import RECIPE, altered
from tuneproof.storage import altered_files


def files_claim(changed: list[str]) -> Claim:
    if changed:
        message = f"{', '.join(dict.fromkeys(changed))} changed after the stage finished"
        return judged("files", message, [reason("files_altered", message)])
    return judged("files", "every file has the hash that was recorded", [])


def verify_training(folder: Path, thresholds: Thresholds, reload: Path | None = None) -> Verdict:
    """Judge a train stage, or what `with_proof` wrote. Without `reload`, the newest probe in the folder is used."""
    changed = altered(folder) if (folder / RECIPE).exists() else []
    reload = reload or max(folder.glob("reload-*.json"), key=lambda path: path.stat().st_mtime, default=None)
    try:
        evidence, steps = Evidence.read(folder / EVIDENCE), read_steps(folder)
        method, reloaded = METHODS[evidence.request.method], Reload.read(reload) if reload and reload.exists() else None
        verdict = judge(evidence, steps, reloaded, thresholds, method.check_signal, method.can_sample)
    except (OSError, ValueError, KeyError):
        return Verdict(claims=[files_claim(changed or [f"{EVIDENCE}, {EVENTS} or the reload probe"])])
    if not changed and adapter_digest(folder / ADAPTER) != evidence.adapter:
        changed = [ADAPTER]
    return verdict.plus(files_claim(changed))


def verify_by_proof(training: Path, proof: Path | None) -> Verdict:
    """Judge a train stage with the thresholds and the probe of the prove stage in `proof`, or else the defaults."""
    if proof is None:
        return verify_training(training, Thresholds())
    if changed := altered(proof):
        return Verdict(claims=[files_claim([f"{proof.name}/{name}" for name in changed])])
    recipe = json.loads((proof / RECIPE).read_bytes())
    reload, expected = reload_path(training, recipe["engine"]), (proof / RELOAD_DIGEST).read_text()
    if expected and altered_files(training, {reload.name: expected}):
        return Verdict(claims=[files_claim([reload.name])])
    return verify_training(training, Thresholds.model_validate(recipe["thresholds"]), reload)
