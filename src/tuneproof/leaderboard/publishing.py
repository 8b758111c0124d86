"""Turns finished stages into records, and writes the pipeline's manifest."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from tuneproof.errors import InputError
from tuneproof.leaderboard.records import (
    MANIFEST,
    Manifest,
    ManifestEntry,
    Record,
    RecordStore,
    TrainingSummary,
    read_manifest,
)
from tuneproof.planning.plan import Plan, PlannedRun
from tuneproof.proof.evidence import EVENTS, EVIDENCE, Evidence, Step, read_steps
from tuneproof.proof.verdict import VERDICT, Verdict
from tuneproof.stages.job import Conditions, Stage
from tuneproof.stages.receipts import Label, read_receipt
from tuneproof.stages.recipes import ChooseRecipe
from tuneproof.stages.scores import OVERLAP, SCORES, Overlap, Scores, winner
from tuneproof.stages.store import STAGES
from tuneproof.storage import altered_files, write_atomically


class Outcomes:
    def __init__(self, plan: Plan, shelf: RecordStore) -> None:
        self._winners: dict[Path, int | None] = {}
        self._rejected: set[Path] = set()
        for stage in plan.stages():
            recipe, receipt = stage.recipe, stage.receipt()
            if isinstance(recipe, ChooseRecipe) and receipt:
                self._winners[stage.folder] = receipt.chosen
            elif isinstance(recipe, ChooseRecipe):
                found = [[shelf.find(*fingerprints) for fingerprints in seeds] for seeds in recipe.candidates]
                records = [[one and one.record for one in seeds] for seeds in found]
                if all(record for seeds in records for record in seeds):
                    scores = [[record.scores.mean for record in seeds if record and record.scores] for seeds in records]
                    self._winners[stage.folder] = winner(scores)
            elif recipe.kind == "prove" and (receipt.rejected if receipt else shelf.find(recipe.fingerprint, None)):
                self._rejected.add(stage.folder)

    def is_expected(self, when: Conditions) -> bool:
        """Of the alternatives that follow a sweep, this is the winner's, or while there is none, the first."""
        return all((self._winners.get(choice) or 0) == index for choice, index in when.choices)

    def is_blocked(self, when: Conditions) -> bool:
        has_no_winner = any(self._winners.get(choice, 0) is None for choice, _ in when.choices)
        return has_no_winner or any(proof in self._rejected for _, proof in when.proofs)


CURVE_POINTS = 100


def publish(plan: Plan) -> Path:
    """Returns the pipeline's folder of results."""
    folder, data = plan.results / plan.name, plan.data
    outcomes, entries = Outcomes(plan, RecordStore(folder)), []
    skipped = _skipped_before(folder)
    for target in plan.runs:
        is_unscored = target.role == "reference" and (done := target.eval.receipt()) and SCORES not in done.files
        if is_unscored or not outcomes.is_expected(target.eval.when):
            continue
        label = target.label.model_copy(update={"model": plan.public_names.get(str(target.label.model))})
        record, is_unknown = _record(target, label, data), not all(map(read_receipt, target.eval.when.gates))
        entries.append(
            ManifestEntry(
                label=label,
                method=target.method,
                role=target.role,
                parent=target.parent,
                train=target.train and target.train.recipe.fingerprint,
                prove=target.prove and target.prove.recipe.fingerprint,
                eval=target.eval.recipe.fingerprint,
                record=record and record.publish(folder),
                blocked=target.train is not None and outcomes.is_blocked(target.train.when),
                skipped=target.eval.when.is_skipped() or (is_unknown and target.eval.recipe.fingerprint in skipped),
            )
        )
    stages = sorted({stage.recipe.fingerprint for stage in plan.stages()})
    Manifest(split=plan.split, weights=plan.weights, entries=entries, stages=stages).write(folder / MANIFEST)
    if not (plan.results / ".gitignore").exists():
        write_atomically(plan.results / ".gitignore", f"/{STAGES}/\n")
    return folder


def _skipped_before(folder: Path) -> set[str]:
    """A gate leaves no record, so on a machine that has not run it, the last manifest knows best."""
    try:
        return {entry.eval for entry in read_manifest(folder).entries if entry.skipped}
    except (InputError, OSError):
        return set()


def _is_intact(folder: Path, *names: str) -> bool:
    """An edited file must not be laundered into a new record."""
    receipt = read_receipt(folder)
    return receipt is not None and not altered_files(folder, {name: receipt.files.get(name, "") for name in names})


def _record(target: PlannedRun, label: Label, data: dict[Path, Stage]) -> Record | None:
    stages = [stage for stage in target.stages() if stage.state() in ("done", "rejected")]
    needed = [stage for stage in target.stages() if stage is not target.before]
    is_scored = all(stage in stages for stage in needed) and _is_intact(target.eval.folder, SCORES)
    train, prove = target.train, target.prove
    if not (is_scored or (prove and prove.state() == "rejected")) or (prove and not _is_intact(prove.folder, VERDICT)):
        return None
    training = _training(train) if train and _is_intact(train.folder, EVIDENCE, EVENTS) else None
    if is_scored and train and not training:
        return None
    recipes = {stage.recipe.kind: stage.recipe.plain() for stage in stages}
    sources = {
        f"{one.recipe.kind}_data": data[one.inputs["data"]].recipe.plain() for one in stages if "data" in one.inputs
    }
    return Record(
        label=label.model_copy(update={"split": target.eval.label.split}),
        recipes={**recipes, **sources},
        verdict=Verdict.read(prove.folder / VERDICT) if prove else None,
        training=training,
        scores=Scores.read(target.eval.folder / SCORES) if is_scored else None,
        cost={stage.recipe.kind: receipt.cost for stage in stages if (receipt := stage.receipt())},
    )


def _training(train: Stage) -> TrainingSummary:
    steps, data = read_steps(train.folder), train.inputs["data"]
    return TrainingSummary(
        steps=len(steps),
        tokens=sum(step.all_tokens for step in steps),
        curves=_curves(steps),
        overlap=Overlap.read(data / OVERLAP) if _is_intact(data, OVERLAP) else None,
        notes=Evidence.read(train.folder / EVIDENCE).notes,
    )


def _curves(steps: Sequence[Step]) -> dict[str, list[float | None]]:
    components = dict.fromkeys(name for step in steps for name in step.components)
    series: dict[str, Sequence[float | None]] = {
        "reward": [
            fmean(step.rewards) if step.rewards and all(map(math.isfinite, step.rewards)) else None for step in steps
        ],
        **{f"reward: {name}": [step.components.get(name) for step in steps] for name in components},
        "loss": [step.loss for step in steps],
        "teacher gap": [step.teacher_gap if step.teacher_gap != step.loss else None for step in steps],
        "alignment coverage": [step.alignment.coverage if step.alignment else None for step in steps],
        "alignment granularity": [step.alignment.granularity if step.alignment else None for step in steps],
        "value loss": [step.critic.loss if step.critic else None for step in steps],
        "KL": [step.kl for step in steps],
        "gradient norm": [step.grad_norm for step in steps],
    }
    width = max(1, math.ceil(len(steps) / CURVE_POINTS))
    curves = {
        name: [_mean(values[i : i + width]) for i in range(0, len(steps), width)] for name, values in series.items()
    }
    return {name: points for name, points in curves.items() if any(point is not None for point in points)}


def _mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return float(f"{fmean(finite):.4g}") if finite else None
