"""Sums up what the records say of each judge, for board.py."""

from collections.abc import Iterable

from tuneproof.leaderboard.schema import JudgeSummary
from tuneproof.records.files import JudgeRecord, Record
from tuneproof.stages.scores import JudgeCalls


def judge_summaries(records: Iterable[Record]) -> list[JudgeSummary]:
    """Return one summary for each judge of each task. A stage that several records share counts once."""
    by_trial: dict[tuple[str, str], list[JudgeRecord]] = {}
    for record in records:
        for judge in record.judges:
            task = record.label.trained_on if judge.use == "reward" else None
            by_trial.setdefault((task or record.label.task, judge.trial), []).append(judge)
    summaries = []
    for (task, _), uses in by_trial.items():
        total = JudgeCalls.total({stage: calls for use in uses for stage, calls in use.calls.items()}.values())
        summaries.append(
            JudgeSummary(
                task=task,
                model=uses[0].model,
                uses=sorted({use.use for use in uses}),
                agreement=uses[0].agreement,
                calls=total.calls,
                cached=total.cached,
            )
        )
    return sorted(summaries, key=lambda summary: (summary.task, summary.uses, summary.model))
