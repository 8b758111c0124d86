"""The eval stage of an adapter made elsewhere, which is audited as far as its files allow, and scored unless dead."""

import textwrap
from pathlib import Path

import numpy as np

from tuneproof.errors import InputError, is_out_of_memory
from tuneproof.proof.audit import audit, audited_content, find_adapter
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import VERDICT, Claim, Verdict, cannot_tell, judged, reason
from tuneproof.proof.weights import adapter_digest
from tuneproof.stages.stage import EvalStage
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.foreign_tokens import fit_embeddings, own_renderer
from tuneproof.workers.models.loading import load_adapter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.engine import LocalEngine, close_engine
from tuneproof.workers.stages.evaluate import evaluate

PROBE_TEXT = "Name a colour, such as red or green, and add 12 to 30."


def run(stage: EvalStage, progress: Reporter) -> Outputs:
    folder = stage.files["adapter"]
    if not (adapter := find_adapter(folder)) or audited_content(folder, adapter) != stage.recipe.imported:
        raise InputError(f"{folder} changed after this run was planned. Run the same command again.")
    verdict = audit(folder, adapter, None)
    if not verdict.reasons:
        close_engine()
        engine = LocalEngine(stage.files["model"], stage.recipe.runtime, None)
        probe = TokenRow.ending(ids := engine.renderer.tokenizer(PROBE_TEXT)["input_ids"], len(ids) - 1)
        before = engine.sampler.score([probe])
        try:
            put_on(engine, adapter, folder)
        except InputError as error:
            raise InputError(f"runs.{stage.label.run}.adapter: {error}") from None
        effect = _effect(float(np.abs(np.subtract(engine.sampler.score([probe]), before)).max()))
        verdict = Verdict(claims=[effect if claim.name == effect.name else claim for claim in verdict.claims])
    verdict.write(stage.folder / VERDICT)
    if verdict.reasons:
        progress.say(f"rejected. {verdict.reasons[0]}")
        return Outputs([VERDICT], rejected=True)
    outputs = evaluate(stage, engine, adapter_digest(adapter), progress)
    return outputs._replace(files=[*outputs.files, VERDICT])


def put_on(engine: LocalEngine, adapter: Path, folder: Path) -> None:
    """Make the engine run the adapter as its maker would. A checkpoint's tokenizer may lie in the output folder."""
    base, engine.renderer = engine.renderer, own_renderer(engine.renderer, engine.config, [adapter, folder])
    fit_embeddings(engine.sampler.model, adapter, base.tokenizer, engine.renderer.tokenizer)
    engine.sampler.model.generation_config.eos_token_id = engine.renderer.stop_ids
    try:
        engine.sampler.model = load_adapter(engine.sampler.model, adapter).eval()
    except (ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        why = textwrap.shorten(str(error), 400, placeholder=" ...")
        raise InputError(f"it does not fit its base ({why}). Name the one that it was trained on as `model`.") from None


def _effect(change: float) -> Claim:
    """The adapter has no probe to reproduce, so all that can be shown is that loading it changes the model."""
    measured = f"loading the adapter moves a log-prob by {change:.3g}"
    if change > Thresholds().min_probe_change:
        return cannot_tell("scored_model", f"{measured}, but its trainer left no probe to compare with")
    return judged("scored_model", measured, [reason("no_effect", measured)])
