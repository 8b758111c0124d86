"""Puts each judge's agreement and calls into records, for publishing.py."""

from collections.abc import Iterable

from tuneproof.records.files import JudgeRecord
from tuneproof.stages.receipts import PREFIX, altered
from tuneproof.stages.recipes import GRADING
from tuneproof.stages.scores import AGREEMENT, JudgeCalls, judge_calls_file
from tuneproof.stages.stage import ScoringStage, Stage
from tuneproof.tasks.judge_trial import Agreement


def judge_records(stages: Iterable[Stage]) -> list[JudgeRecord] | None:
    """Return what a run's finished stages say of their judges, or None if the trial of one is missing or damaged."""
    records = []
    for stage in stages:
        for role, access in stage.judges.items() if isinstance(stage, ScoringStage) else ():
            if altered(access.trial):
                return None
            files = {access.trial: access.trial / judge_calls_file(GRADING), stage.folder: access.calls}
            calls = {folder.name[-PREFIX:]: JudgeCalls.read(file) for folder, file in files.items() if file.exists()}
            records.append(
                JudgeRecord(
                    model=access.name,
                    use="grader" if role == GRADING else "reward",
                    trial=access.trial.name[-PREFIX:],
                    agreement=Agreement.read(access.trial / AGREEMENT),
                    calls=calls,
                )
            )
    return records
