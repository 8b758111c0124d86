"""Turns a run's finished stages into its record, for publishing.py."""

import math
from collections.abc import Sequence
from itertools import accumulate, product
from pathlib import Path
from statistics import fmean
from typing import Any

from tuneproof.planning.plan import PlannedRun, Round
from tuneproof.proof.evidence import EVENTS, EVIDENCE, Evidence, Step, read_steps
from tuneproof.proof.verdict import VERDICT, Verdict
from tuneproof.records.files import (
    CURVE_POINTS,
    CurvePoint,
    Record,
    TrainingSummary,
)
from tuneproof.records.judges import judge_records
from tuneproof.stages.payments import Paid
from tuneproof.stages.receipts import PREFIX, Label, read_receipt
from tuneproof.stages.scores import OVERLAP, REPRODUCTIONS, SCORES, Overlap, Reproductions, Scores
from tuneproof.stages.stage import AnyStage, DataStage, EvalStage, ScoringStage, Stage
from tuneproof.storage import altered_files


def _is_intact(folder: Path, *names: str) -> bool:
    """Tell whether these files are as the stage left them. An edit must not be laundered into a new record."""
    receipt = read_receipt(folder)
    return receipt is not None and not altered_files(folder, {name: receipt.files.get(name, "") for name in names})


def record_of(run: PlannedRun, label: Label, data: dict[Path, DataStage]) -> Record | None:
    """Return the run's score or its rejection, or None while it has neither."""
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
    return bare_record(label.replace(split=run.eval.label.split), stages, data).replace(
        judges=judges,
        overlap=outline.overlap if outline else None,
        verdict=Verdict.read(prove.folder / VERDICT) if prove else None,
        training=training,
        scores=Scores.read(run.eval.folder / SCORES) if is_scored else None,
        earlier_rounds=earlier_rounds,
        paid=payments_of(finished),
    )


def payments_of(stages: Sequence[Stage]) -> dict[str, list[Paid]]:
    """Return what servers charged the stages and their judges' trials, by the start of each one's fingerprint."""
    trials = [judge.trial for stage in stages if isinstance(stage, ScoringStage) for judge in stage.judges.values()]
    receipts = filter(None, map(read_receipt, [*trials, *(stage.folder for stage in stages)]))
    return {receipt.fingerprint[:PREFIX]: receipt.paid for receipt in receipts if receipt.paid}


def _round_record(each: Round, finished: list[AnyStage], label: Label, data: dict[Path, DataStage]) -> Record | None:
    if not (_is_intact(each.train.folder, EVIDENCE, EVENTS) and _is_intact(each.prove.folder, VERDICT)):
        return None
    stages = [stage for stage in (each.before, each.train, each.prove) if stage and stage in finished]
    record = bare_record(label, stages, data)
    return record.replace(verdict=Verdict.read(each.prove.folder / VERDICT), training=_training(each.train))


def bare_record(label: Label, stages: Sequence[Stage], data: dict[Path, DataStage]) -> Record:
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
