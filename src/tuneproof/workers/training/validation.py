"""Serves `evaluate_every` and `keep` on every backend: it scores a training's snapshots, and keeps the best or last.

Training only saves snapshots. They are scored once it has ended, so that validation cannot change what is learnt, and
needs no memory beside the trainer's. Both backends' `run` call `train_and_validate`.
"""

import importlib
import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import Interrupted
from tuneproof.proof.evidence import ADAPTER, EVIDENCE, START, Evidence, Step, read_steps
from tuneproof.proof.weights import adapter_digest, measure_change
from tuneproof.stages.stage import SNAPSHOT_SCORER, TrainStage
from tuneproof.storage import CHECKPOINTS, Frozen
from tuneproof.workers import interruption
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.budget import release_memory
from tuneproof.workers.training.checkpoints import damaged_files, seal, snapshots, writing_snapshot
from tuneproof.workers.training.event_log import EventLog

TRAINED = "trained"
"""The checkpoint which says that the last step was taken. It holds a `FinishedTraining`."""
FINISHED, PROBE, RESULT = "finished.json", "probe.json", "result.json"


class FinishedTraining(Frozen):
    evidence: Evidence
    """The evidence of the last step's adapter."""
    outputs: Outputs
    seconds: float
    """How long the attempt that finished the training took."""


class SnapshotProbe(Frozen):
    log_probs: list[float]


class SnapshotResult(Frozen):
    score: float | None
    """None if the snapshot is broken, or the evaluation engine did not load it as it was trained."""
    would_be_proved: bool
    seconds: float


def save_snapshots(stage: TrainStage, event_log: EventLog) -> None:
    """Call this after each step, before its checkpoint. With the first step's, it saves the starting adapter too."""
    validation, step, start = stage.recipe.validation, len(event_log.steps), event_log.starting_state
    if not (validation and start):
        return
    if step == 1:
        with writing_snapshot(stage.folder, 0) as folder:
            shutil.copytree(stage.folder / START, folder / ADAPTER)
            SnapshotProbe(log_probs=start.log_probs).write(folder / PROBE)
    if step % validation.every == 0 or step == stage.recipe.settings.steps:
        with event_log.clock.paused(), writing_snapshot(stage.folder, step) as folder:
            event_log.policy.save(folder / ADAPTER)
            SnapshotProbe(log_probs=event_log.probe_again()).write(folder / PROBE)


def train_and_validate(stage: TrainStage, progress: Reporter, train: Callable[[], Outputs]) -> Outputs:
    """Call `train` unless an earlier attempt finished it, and then validate if the recipe asks for that."""
    if not stage.recipe.validation:
        return train()
    checkpoint = stage.folder / CHECKPOINTS / TRAINED
    if damaged_files(stage.folder, checkpoint):
        shutil.rmtree(checkpoint, ignore_errors=True)
        started, outputs = time.monotonic(), train()
        evidence = Evidence.read(stage.folder / EVIDENCE)
        if evidence.stopped_early or len(read_steps(stage.folder)) != evidence.request.steps:
            return outputs  # The proof rejects such a run, whichever adapter it keeps.
        finished = FinishedTraining(evidence=evidence, outputs=outputs, seconds=time.monotonic() - started)
        finished.write(checkpoint / FINISHED)
        seal(stage.folder, checkpoint, stage.recipe.settings.steps)
        if interruption.is_requested():
            raise Interrupted
        earlier_seconds = outputs.earlier_seconds
    else:
        for say in (progress.say, print):  # The stage's log keeps it.
            say("resuming after the last step")
        finished = FinishedTraining.read(checkpoint / FINISHED)
        earlier_seconds = finished.outputs.earlier_seconds + finished.seconds
    earlier_seconds += _validate(stage, progress, finished.evidence)
    return finished.outputs._replace(earlier_seconds=earlier_seconds)


def _validate(stage: TrainStage, progress: Reporter, last: Evidence) -> float:
    """Give the stage the kept snapshot's adapter and evidence. Return the time that earlier attempts spent on this."""
    assert stage.recipe.validation
    steps, folders = read_steps(stage.folder), snapshots(stage.folder, last.request.steps)
    results, earlier_seconds = {}, 0.0
    for step, folder in folders.items():
        with suppress(OSError, ValueError):
            results[step] = SnapshotResult.read(folder / RESULT)
            earlier_seconds += results[step].seconds
        if step not in results:
            release_memory()  # The trainer's, or that of the last snapshot's model.
            evidence = _evidence_of(folder, stage.folder / START, last, step)
            results[step] = _score(stage, _ValidationProgress(progress, step), folder, evidence, steps)
            results[step].write(folder / RESULT)
    scores = {step: result.score for step, result in results.items() if result.score is not None}
    candidates = [step for step in scores if results[step].would_be_proved]
    # If none would be proved, the last one stays, and the proof says what is wrong with it.
    kept, evidence = last.request.steps, last
    if stage.recipe.validation.keep == "best" and candidates:
        kept = max(candidates, key=lambda step: (scores[step], step))
        evidence = _evidence_of(folders[kept], stage.folder / START, last, kept)
        progress.say(f"kept the adapter of step {kept} of {len(steps)}, which scores {scores[kept]:.1%} on validation")
    shutil.rmtree(stage.folder / ADAPTER, ignore_errors=True)
    shutil.copytree(folders[kept] / ADAPTER, stage.folder / ADAPTER)
    evidence.replace(validation_scores=scores).write(stage.folder / EVIDENCE)
    return earlier_seconds


def _evidence_of(snapshot: Path, start: Path, last: Evidence, step: int) -> Evidence:
    """Return the training's evidence as it is if this snapshot is kept."""
    return last.replace(
        kept_step=step,
        adapter=adapter_digest(snapshot / ADAPTER),
        weights=measure_change(start, snapshot / ADAPTER),
        probe=last.probe.replace(trained=SnapshotProbe.read(snapshot / PROBE).log_probs),
    )


def _score(
    stage: TrainStage, progress: Reporter, snapshot: Path, evidence: Evidence, steps: Sequence[Step]
) -> SnapshotResult:
    """Lay the snapshot out as a train stage's folder, judge it as the proof would, and evaluate it in that folder."""
    assert stage.validation
    started = time.monotonic()
    if not all(map(math.isfinite, evidence.probe.trained)):
        progress.say("no score, because the model's log-probs are not finite")
        return SnapshotResult(score=None, would_be_proved=False, seconds=0)
    if not (snapshot / START).exists():
        (snapshot / START).symlink_to(os.path.relpath(stage.folder / START, snapshot))
    evidence.write(snapshot / EVIDENCE)
    inputs = stage.validation.inputs | {"subject": snapshot}
    evaluation = stage.validation.replace(folder=snapshot, inputs=inputs)
    scorer = importlib.import_module(SNAPSHOT_SCORER)
    score, would_be_proved = scorer.score_and_judge(evaluation, progress, evidence, steps)
    return SnapshotResult(score=score, would_be_proved=would_be_proved, seconds=time.monotonic() - started)


class _ValidationProgress(NamedTuple):
    """The evaluation's `Reporter`, whose lines say which snapshot they are about."""

    progress: Reporter
    step: int

    def say(self, text: str) -> None:
        self.progress.say(f"validation at step {self.step}: {text}")

    def advance(self, unit: str, done: int, total: int, **values: float) -> None:
        if done < total:  # The score follows the last one at once.
            self.progress.advance(f"validation at step {self.step}: {unit}", done, total, **values)
