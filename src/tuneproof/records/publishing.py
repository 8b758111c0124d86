"""Writes the records of what has finished, and the manifest, at each round and at the end."""

from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan, PlannedRace, PlannedRun
from tuneproof.records.concealing import concealed
from tuneproof.records.files import (
    MANIFEST,
    Manifest,
    ManifestEntry,
    PublishedRace,
    Record,
    RecordStore,
    read_manifest,
)
from tuneproof.records.folders import claim_folder
from tuneproof.records.from_stages import bare_record, payments_of, record_of
from tuneproof.records.keeping import EarlierRecords, Kept
from tuneproof.records.shared_items import shared_in_stages
from tuneproof.stages.receipts import Label, read_receipt
from tuneproof.stages.recipes import ChooseRecipe
from tuneproof.stages.scores import SCORES
from tuneproof.stages.stage import AnyStage, ChooseStage, EvalStage, ProveStage
from tuneproof.stages.store import STAGES
from tuneproof.storage import write_atomically
from tuneproof.tuning.sweeps import winner


def recorded_winner(folder: Path, sweep: ChooseRecipe, labels: Sequence[Label]) -> int:
    """Return the candidate that wins by a pipeline's records, as in a fresh clone.

    Where they are of other recipes, it is the one that won last, or else the first. `labels` has each as the winner.
    """
    records = RecordStore(folder)
    files = [records.find(prove, evaluation) for [(prove, evaluation)] in sweep.candidates]
    found = [file.record for file in files if file and file.record]
    if len(found) == len(files):
        return winner([record.scores.score if record.scores else None for record in found]) or 0
    winners = {entry.label.replace(seed=None) for entry in _last_entries(folder) if entry.role != "candidate"}
    return next((place for place, label in enumerate(labels) if label in winners), 0)


def _kept_records(plan: Plan, asked: Plan, folder: Path) -> dict[Path, Kept]:
    """Return the records from other machines that stay current, by the evaluation or the proof that they stand for.

    They are those of the runs that were not asked for, and have no result of their own recipe.
    """
    records, data, wanted = RecordStore(folder), plan.data, {run.eval.folder for run in asked.runs}
    unasked = [
        run
        for run in plan.runs
        if run.eval.folder not in wanted
        and not run.eval.receipt()
        and not records.find(run.prove.recipe.fingerprint if run.prove else None, run.eval.recipe.fingerprint)
    ]
    if not unasked:
        return {}

    def planned(run: PlannedRun, stages: Iterable[AnyStage | None]) -> Record:
        return bare_record(run.label, list(filter(None, stages)), data)

    trainings = (planned(run, dict(each).values()) for run in plan.runs for each in run.rounds())
    earlier, kept = EarlierRecords(folder, trainings), {}
    for run in unasked:
        found = earlier.like(planned(run, [run.before, run.train, run.prove, run.eval]))
        kept[run.eval.folder] = None if found and _counts_seen_items(found.record, run.eval) else found
        for each in run.rounds():
            if not (each.prove.receipt() or kept[run.eval.folder]):
                kept[each.prove.folder] = earlier.like(planned(run, dict(each).values()))
    return {stage: found for stage, found in kept.items() if found}


def _counts_seen_items(record: Record, stage: AnyStage) -> bool:
    """Tell whether this machine knows of more items that an imported model trained on than its record leaves out."""
    seen = stage.seen.items if isinstance(stage, EvalStage) and stage.seen else ()
    return bool(record.scores and len(seen) > len(record.scores.left_out))


def _dead_ends(plan: Plan, records: RecordStore, kept: Container[Path], skipped_before: set[str]) -> set[Path]:
    """Return the proofs that failed and the sweeps that nobody won, by their receipts or else by the records."""
    ends: set[Path] = set()
    skipped = {run.eval.when for run in plan.runs if _is_skipped(run, skipped_before)}
    for stage in plan.stages():
        if isinstance(stage, ProveStage):
            receipt = stage.receipt()
            is_recorded = not receipt and (stage.folder in kept or bool(records.find(stage.recipe.fingerprint, None)))
            is_end = receipt.rejected if receipt else is_recorded
        elif isinstance(stage, ChooseStage):
            candidates = [when for _, when in stage.candidates]
            is_end = all(when.have_failed() or when in skipped or ends & set(when.needs()) for when in candidates)
        else:
            continue
        if is_end:
            ends.add(stage.folder)
    return ends


def publish(plan: Plan, asked: Plan | None = None) -> Path:
    """Publish the whole plan, of which `asked` is the part that is to run. Return the pipeline's folder of results."""
    folder, stages = plan.results / plan.name, {stage.recipe.fingerprint for stage in plan.stages()}
    owner = claim_folder(plan.file, folder, stages)
    # A gate leaves no record by which to tell that it skipped a run.
    data_stages, skipped_before = plan.data, {entry.eval for entry in _last_entries(folder) if entry.skipped}
    kept = _kept_records(plan, asked or plan, folder)
    dead_ends = _dead_ends(plan, RecordStore(folder), kept, skipped_before)
    entries = []
    for run in (run.up_to_a_rejection(dead_ends) for run in plan.runs):
        receipt = run.eval.receipt() if run.role == "reference" else None
        if receipt and SCORES not in receipt.files:
            continue
        if run.role == "transfer" and (dead_ends & set(run.eval.when.needs()) or run.eval.state() == "rejected"):
            continue  # The run's own entry says why.
        label = run.label.replace(model=plan.public_names.get(str(run.label.model)))
        record = record_of(run, label, data_stages)
        entry = ManifestEntry(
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
        if not record and (earlier := kept.get(run.eval.folder) or (run.prove and kept.get(run.prove.folder))):
            entry = _keeping(entry, earlier)
            stages.update(name for each in earlier.record.rounds for name in each.fingerprints.values())
        entries.append(entry)
    shared = shared_in_stages(plan, folder)
    manifest = Manifest(
        owner=owner,
        split=plan.split,
        weights=plan.weights,
        margin=plan.margin,
        entries=entries,
        stages=sorted(stages),
        shared_items=shared,
        races=[_published_race(plan, race) for race in plan.races],
    )
    manifest.write(folder / MANIFEST)
    if not (plan.results / ".gitignore").exists():
        write_atomically(plan.results / ".gitignore", f"/{STAGES}/\n")
    return folder


def _keeping(entry: ManifestEntry, kept: Kept) -> ManifestEntry:
    record = kept.record
    return entry.replace(
        train=record.fingerprint("train"),
        prove=record.fingerprint("prove"),
        eval=record.fingerprint("eval") or entry.eval,
        record=kept.name,
        blocked=False,
        skipped=False,
        made_with=kept.made_with or ["other software"],
    )


def _published_race(plan: Plan, planned: PlannedRace) -> PublishedRace:
    label, stages = planned.label, plan.stages()
    own = [stage for stage in stages if (stage.label.model, stage.label.task) == (label.model, label.task)]
    paid = {run: payments_of([stage for stage in own if stage.label.run == run]) for run in planned.winners}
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


def _last_entries(folder: Path) -> list[ManifestEntry]:
    try:
        return read_manifest(folder).entries
    except (InputError, OSError):
        return []
