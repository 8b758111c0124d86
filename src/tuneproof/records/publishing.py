"""Turns finished stages into records and writes the manifest, at each round and at the end."""

import math
from collections.abc import Sequence
from itertools import accumulate, product
from pathlib import Path
from statistics import fmean
from typing import Any

from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan, PlannedRace, PlannedRun, Round
from tuneproof.proof.evidence import EVENTS, EVIDENCE, Evidence, Step, read_steps
from tuneproof.proof.verdict import VERDICT, Verdict
from tuneproof.records.concealing import concealed
from tuneproof.records.files import (
    CURVE_POINTS,
    MANIFEST,
    CurvePoint,
    Manifest,
    ManifestEntry,
    PublishedRace,
    Record,
    RecordStore,
    TrainingSummary,
    read_manifest,
)
from tuneproof.records.folders import claim_folder
from tuneproof.records.judges import judge_records
from tuneproof.records.shared_items import shared_in_stages
from tuneproof.stages.payments import Paid
from tuneproof.stages.receipts import PREFIX, Label, read_receipt
from tuneproof.stages.recipes import ChooseRecipe
from tuneproof.stages.scores import OVERLAP, REPRODUCTIONS, SCORES, Overlap, Reproductions, Scores
from tuneproof.stages.stage import AnyStage, ChooseStage, DataStage, EvalStage, ProveStage, ScoringStage, Stage
from tuneproof.stages.store import STAGES
from tuneproof.storage import altered_files, write_atomically
from tuneproof.tuning.sweeps import winner


def recorded_winner(records: RecordStore, sweep: ChooseRecipe) -> int:
    """Return the candidate that wins by the records, as in a fresh clone. If they tell of none, return the first."""
    files = [records.find(prove, evaluation) for [(prove, evaluation)] in sweep.candidates]
    found = [file.record for file in files if file and file.record]
    if len(found) < len(files):
        return 0
    return winner([record.scores.score if record.scores else None for record in found]) or 0


def _dead_ends(plan: Plan, records: RecordStore, skipped_before: set[str]) -> set[Path]:
    """Return the proofs that failed and the sweeps that nobody won, by their receipts or else by the records."""
    ends: set[Path] = set()
    skipped = {run.eval.when for run in plan.runs if _is_skipped(run, skipped_before)}
    for stage in plan.stages():
        if isinstance(stage, ProveStage):
            receipt = stage.receipt()
            is_end = receipt.rejected if receipt else bool(records.find(stage.recipe.fingerprint, None))
        elif isinstance(stage, ChooseStage):
            candidates = [when for _, when in stage.candidates]
            is_end = all(when.have_failed() or when in skipped or ends & set(when.needs()) for when in candidates)
        else:
            continue
        if is_end:
            ends.add(stage.folder)
    return ends


def publish(plan: Plan) -> Path:
    """Write the records of what has finished, and the manifest. Return the pipeline's folder of results."""
    folder = plan.results / plan.name
    claim_folder(plan.file, folder)
    data_stages, skipped_before = plan.data, _skipped_before(folder)
    dead_ends = _dead_ends(plan, RecordStore(folder), skipped_before)
    entries = []
    for run in (run.up_to_a_rejection(dead_ends) for run in plan.runs):
        receipt = run.eval.receipt() if run.role == "reference" else None
        if receipt and SCORES not in receipt.files:
            continue
        if run.role == "transfer" and (dead_ends & set(run.eval.when.needs()) or run.eval.state() == "rejected"):
            continue  # The run's own entry says why.
        label = run.label.replace(model=plan.public_names.get(str(run.label.model)))
        record = _record(run, label, data_stages)
        entries.append(
            ManifestEntry(
                label=label,
                method=run.method,
                role=run.role,
                parent=run.parent,
                train=run.train and run.train.recipe.fingerprint,
                prove=run.prove and run.prove.recipe.fingerprint,
                eval=run.eval.recipe.fingerprint,
                record=record and concealed(record).publish(folder),
                blocked=run.train is not None and bool(dead_ends & set(run.train.when.needs())),
                skipped=_is_skipped(run, skipped_before),
                has_own_reward=_has_own_reward(run),
            )
        )
    stages = sorted({stage.recipe.fingerprint for stage in plan.stages()})
    shared = shared_in_stages(plan, folder)
    manifest = Manifest(
        split=plan.split,
        weights=plan.weights,
        margin=plan.margin,
        entries=entries,
        stages=stages,
        shared_items=shared,
        races=[_published_race(plan, race) for race in plan.races],
    )
    manifest.write(folder / MANIFEST)
    if not (plan.results / ".gitignore").exists():
        write_atomically(plan.results / ".gitignore", f"/{STAGES}/\n")
    return folder


def _published_race(plan: Plan, planned: PlannedRace) -> PublishedRace:
    label, stages = planned.label, plan.stages()
    own = [stage for stage in stages if (stage.label.model, stage.label.task) == (label.model, label.task)]
    paid = {run: _paid([stage for stage in own if stage.label.run == run]) for run in planned.winners}
    return PublishedRace(
        task=label.task,
        model=plan.public_names[str(label.model)],
        race=planned.race,
        paid={run: payments for run, payments in paid.items() if payments},
    )


def _has_own_reward(run: PlannedRun) -> bool:
    recipes = [stage.recipe for stage in (run.before, run.train) if stage and run.role != "transfer"]
    parts = [part for recipe in recipes for part in recipe.components.values()]
    return any(part.scorer != run.eval.recipe.grader for part in parts)


def _is_skipped(run: PlannedRun, skipped_before: set[str]) -> bool:
    has_run_gates = all(map(read_receipt, run.eval.when.gates))
    return run.eval.when.is_skipped() or (run.eval.recipe.fingerprint in skipped_before and not has_run_gates)


def _skipped_before(folder: Path) -> set[str]:
    """Return the evaluations that the last manifest has as skipped. A gate leaves no record to tell it by."""
    try:
        return {entry.eval for entry in read_manifest(folder).entries if entry.skipped}
    except (InputError, OSError):
        return set()


def _is_intact(folder: Path, *names: str) -> bool:
    """Tell whether these files are as the stage left them. An edit must not be laundered into a new record."""
    receipt = read_receipt(folder)
    return receipt is not None and not altered_files(folder, {name: receipt.files.get(name, "") for name in names})


def _record(run: PlannedRun, label: Label, data: dict[Path, DataStage]) -> Record | None:
    if run.train and not read_receipt(run.train.inputs["data"]):  # The record holds what that stage reports.
        return None
    finished = [stage for stage in run.stages() if stage.state() in ("done", "rejected")]
    last = [stage for stage in (run.before, run.train, run.prove, run.eval) if stage]
    stages, needed = (
        [stage for stage in last if stage in finished],
        [stage for stage in last if stage is not run.before],
    )
    is_scored = all(stage in stages for stage in needed) and _is_intact(run.eval.folder, SCORES)
    # An imported adapter has no proof. Its evaluation audits it, and leaves the verdict.
    train, prove = run.train, run.eval if isinstance(run.eval, EvalStage) and run.eval.recipe.imported else run.prove
    if not (is_scored or (prove and prove.state() == "rejected")) or (prove and not _is_intact(prove.folder, VERDICT)):
        return None
    training = _training(train) if train and _is_intact(train.folder, EVIDENCE, EVENTS) else None
    if is_scored and train and not training:
        return None
    earlier_rounds = list(filter(None, (_round_record(each, finished, label, data) for each in run.earlier_rounds)))
    if (judges := judge_records(finished)) is None or len(earlier_rounds) < len(run.earlier_rounds):
        return None
    learnt_from = run.eval.inputs.get("shots") or run.eval.inputs.get("answers")
    outline = data[learnt_from].outline if learnt_from else None
    return _bare_record(label.replace(split=run.eval.label.split), stages, data).replace(
        judges=judges,
        overlap=outline.overlap if outline else None,
        verdict=Verdict.read(prove.folder / VERDICT) if prove else None,
        training=training,
        scores=Scores.read(run.eval.folder / SCORES) if is_scored else None,
        earlier_rounds=earlier_rounds,
        paid=_paid(finished),
    )


def _paid(stages: Sequence[Stage]) -> dict[str, list[Paid]]:
    trials = [judge.trial for stage in stages if isinstance(stage, ScoringStage) for judge in stage.judges.values()]
    receipts = filter(None, map(read_receipt, [*trials, *(stage.folder for stage in stages)]))
    return {receipt.fingerprint[:PREFIX]: receipt.paid for receipt in receipts if receipt.paid}


def _round_record(each: Round, finished: list[AnyStage], label: Label, data: dict[Path, DataStage]) -> Record | None:
    if not (_is_intact(each.train.folder, EVIDENCE, EVENTS) and _is_intact(each.prove.folder, VERDICT)):
        return None
    stages = [stage for stage in (each.before, each.train, each.prove) if stage and stage in finished]
    record = _bare_record(label, stages, data)
    return record.replace(verdict=Verdict.read(each.prove.folder / VERDICT), training=_training(each.train))


def _bare_record(label: Label, stages: Sequence[Stage], data: dict[Path, DataStage]) -> Record:
    """Return a record with what every kind of stage leaves."""
    recipes: dict[str, dict[str, Any]] = {stage.recipe.kind: stage.recipe.plain() for stage in stages}
    for stage, (role, suffix) in product(stages, {"data": "data", "unlabelled": "unlabelled_data"}.items()):
        if role in stage.inputs:
            recipes[f"{stage.recipe.kind}_{suffix}"] = data[stage.inputs[role]].recipe.plain()
    return Record(
        label=label,
        recipes=recipes,
        cost={stage.recipe.kind: receipt.cost for stage in stages if (receipt := stage.receipt())},
        reproductions={
            stage.recipe.kind: Reproductions.read(stage.folder / REPRODUCTIONS).claims
            for stage in stages
            if _is_intact(stage.folder, REPRODUCTIONS)
        },
    )


def _training(train: Stage) -> TrainingSummary:
    steps, evidence = read_steps(train.folder), Evidence.read(train.folder / EVIDENCE)
    work = [round(total, 4) for total in accumulate((step.work_seconds or 0 for step in steps), initial=0.0)]
    data = train.inputs["data"]
    return TrainingSummary(
        steps=len(steps),
        tokens=sum(step.all_tokens for step in steps),
        curves=_curves(steps),
        overlap=Overlap.read(data / OVERLAP) if _is_intact(data, OVERLAP) else None,
        notes=evidence.notes,
        work_seconds=work[-1] if any(step.work_seconds is not None for step in steps) else None,
        kept_step=evidence.kept_step,
        curve=[
            CurvePoint(step=step, work_seconds=work[step], score=score)
            for step, score in evidence.validation_scores.items()
        ],
    )


def _curves(steps: Sequence[Step]) -> dict[str, list[float | None]]:
    components = dict.fromkeys(name for step in steps for name in step.components)
    by_step: dict[str, Sequence[float | None]] = {
        "reward": [
            fmean(step.rewards) if step.rewards and all(map(math.isfinite, step.rewards)) else None for step in steps
        ],
        **{f"reward: {name}": [step.components.get(name) for step in steps] for name in components},
        "loss": [step.loss for step in steps],
        "teacher gap": [step.teacher_gap for step in steps],
        "alignment coverage": [step.alignment.coverage if step.alignment else None for step in steps],
        "alignment granularity": [step.alignment.granularity if step.alignment else None for step in steps],
        "value loss": [step.critic.loss if step.critic else None for step in steps],
        "KL": [step.kl for step in steps],
        "gradient norm": [step.grad_norm for step in steps],
    }
    width = max(1, math.ceil(len(steps) / CURVE_POINTS))
    curves = {
        name: [_mean(values[i : i + width]) for i in range(0, len(steps), width)] for name, values in by_step.items()
    }
    return {name: points for name, points in curves.items() if any(point is not None for point in points)}


def _mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return float(f"{fmean(finite):.4g}") if finite else None
