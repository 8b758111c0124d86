"""Turns finished stages into records, and writes the pipeline's manifest."""

import json
from pathlib import Path

from tuneproof.leaderboard.records import MANIFEST, Cost, Entry, Manifest, Record
from tuneproof.proof.evidence import EVIDENCE, Evidence
from tuneproof.proof.scores import SCORES, Scores
from tuneproof.proof.verdict import VERDICT, Verdict
from tuneproof.recipe.plan import Plan, Target
from tuneproof.recipe.stage import Stage
from tuneproof.recipe.store import STAGES
from tuneproof.storage import altered_files, write_atomically


def publish(plan: Plan) -> Path:
    """Returns the pipeline's folder of results."""
    folder, data = plan.results / plan.name, {stage.folder: stage for stage in plan.data}
    entries = []
    for target in plan.targets:
        record = _record(target, data)
        entries.append(
            Entry(
                label=target.label.model_copy(update={"model": plan.public_names[str(target.label.model)]}),
                method=target.method,
                parent=target.parent,
                train=target.train and target.train.recipe.fingerprint,
                prove=target.prove and target.prove.recipe.fingerprint,
                eval=target.eval.recipe.fingerprint,
                record=record and record.publish(folder),
                blocked=target.train is not None and target.train.is_blocked(),
            )
        )
    manifest = Manifest(split=plan.split, data=[stage.recipe.fingerprint for stage in plan.data], entries=entries)
    manifest.write(folder / MANIFEST)
    if not (plan.results / ".gitignore").exists():
        write_atomically(plan.results / ".gitignore", f"/{STAGES}/\n")
    return folder


def _record(target: Target, data: dict[Path, Stage]) -> Record | None:
    stages = [stage for stage in target.stages() if stage.state() in ("done", "rejected")]
    if not stages or not (stages[-1] is target.eval or stages[-1].state() == "rejected"):
        return None
    if target.prove and target.prove not in stages:
        return None
    receipts = {stage.recipe.kind: receipt for stage in stages if (receipt := stage.receipt())}

    def intact(stage: Stage | None, name: str) -> bytes | None:
        """An edited file must not be laundered into a new record."""
        if stage not in stages or stage is None:
            return None
        is_altered = altered_files(stage.folder, {name: receipts[stage.recipe.kind].files[name]})
        return None if is_altered else (stage.folder / name).read_bytes()

    evidence, verdict, scores = (
        intact(target.train, EVIDENCE),
        intact(target.prove, VERDICT),
        intact(target.eval, SCORES),
    )
    if (target.prove and not verdict) or (target.eval in stages and not scores):
        return None
    trained = Evidence.model_validate(json.loads(evidence)) if evidence else None
    scored = Scores.model_validate_json(scores) if scores else None
    recipes = {stage.recipe.kind: stage.recipe.plain() for stage in stages}
    return Record(
        recipes=recipes
        | {f"{s.recipe.kind}_data": data[s.inputs["data"]].recipe.plain() for s in stages if "data" in s.inputs},
        adapter=scored.adapter if scored else trained and trained.adapter,
        verdict=Verdict.model_validate_json(verdict) if verdict else None,
        notes=trained.notes if trained else {},
        items=scored and scored.items,
        truncated=scored and scored.truncated,
        cost={
            kind: Cost(seconds=receipt.seconds, peak_memory_mb=receipt.peak_memory_mb, software=receipt.software)
            for kind, receipt in receipts.items()
        },
    )
