"""Sums up what the records say was paid to servers, for board.py."""

from tuneproof.leaderboard.gathering import PipelineRuns
from tuneproof.leaderboard.schema import PaidByRun
from tuneproof.stages.payments import Paid, by_role
from tuneproof.stages.receipts import Label


def paid_by_run(runs: PipelineRuns) -> list[PaidByRun]:
    """Return each run's totals over its seeds and candidates, rejected or not. A shared stage counts for the first."""
    labelled = [(run.entry.label, record.paid) for run in runs.scored for record in run.records.values()]
    labelled += [(result.entry.label, result.record.paid) for result in runs.unscored if result.record]
    for race in runs.manifest.races:
        labelled += [(Label(task=race.task, run=run), paid) for run, paid in race.paid.items()]
    places = {entry.label.run: place for place, entry in reversed(list(enumerate(runs.manifest.entries)))}
    counted: set[str] = set()
    payments: dict[tuple[str, str], list[Paid]] = {}
    for label, by_stage in sorted(labelled, key=lambda pair: places[pair[0].run]):
        for stage in by_stage.keys() - counted:
            payments.setdefault((label.task, str(label.run)), []).extend(by_stage[stage])
            counted.add(stage)
    return [
        PaidByRun(task=task, run=run, **dict(total))
        for (task, run), paid in sorted(payments.items())
        for total in by_role(paid)
    ]
