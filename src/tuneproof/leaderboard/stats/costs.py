"""Adds up what a training cost with its parents and teachers, and says when that is worth it, for the conclusion."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from tuneproof.leaderboard.run_scores import RunScores, sources_of, teacher_of
from tuneproof.leaderboard.schema import SERVED, ScoreRow
from tuneproof.leaderboard.stats.statistics import round_up
from tuneproof.records.files import Record

CHEAPER, LEAST_SAVING = 2, 5
"""A clearly cheaper training takes half the work, and so many seconds less. A smaller saving may be timing noise."""
FEW_REQUESTS = 1000
"""A prompt is no cheaper than a training that pays back against it within this many requests."""
DEARER_ANSWER = 1.1
"""Answers that differ by less than this factor cost the same."""
Trainings = dict[str, Record]
"""A pipeline's records, by the fingerprint of their training."""


def device_seconds(record: Record) -> float:
    """Return what a training cost in all its rounds, with the writing of its demonstrations."""
    stages = [(each, kind) for each in record.rounds for kind in sorted(each.cost.keys() & {"train", "teach"})]
    return sum(each.cost[kind].seconds * max(1, each.recipes[kind]["runtime"]["gpus"]) for each, kind in stages)


def total_seconds(record: Record, trainings: Trainings) -> float | None:
    """Return what a training cost with its parents and teachers, or None if the record of one is missing."""
    lineage = _lineage(record, trainings)
    return sum(map(device_seconds, lineage)) if lineage else None


def total_work(record: Record, trainings: Trainings) -> float | None:
    """Return the work of a training with its parents' and teachers', or None if that of one is unknown."""
    lineage = [each for earlier in _lineage(record, trainings) for each in earlier.rounds]
    work = [earlier.training.work_seconds if earlier.training else None for earlier in lineage]
    teaching = sum(_work(earlier, "teach") for earlier in lineage if "teach" in earlier.cost)
    return sum(filter(None, work)) + teaching if work and None not in work else None


def lacks_a_teachers_work(record: Record, trainings: Trainings) -> bool:
    """Tell whether this training, or one that it builds on, has a teacher that was made outside the pipeline."""
    teachers = ((each.recipes["train"], teacher_of(each)) for each in _lineage(record, trainings))
    return any(taught and not taught.get("train") and taught.get("model") != own["model"] for own, taught in teachers)


def work_unit(record: Record) -> str:
    return "card-seconds" if record.recipes["train"]["runtime"]["device"] == "cuda" else "core-seconds"


def _work(record: Record, kind: str) -> float:
    """Return the core-seconds or card-seconds of a stage that does not time its own work."""
    cost = record.cost[kind]
    return cost.seconds * (record.recipes[kind].get("runtime", {}).get("gpus") or cost.threads or 1)


def _lineage(record: Record, trainings: Trainings) -> list[Record]:
    """Return a training and all that it builds on, each once, or nothing if the record of one is missing."""
    lineage, counted = [record], set()
    for later in lineage:
        for earlier in sources_of(later):
            if earlier not in trainings:
                return []
            if earlier not in counted:
                counted.add(earlier)
                lineage.append(trainings[earlier])
    return lineage


def mean_curve(seeds: Sequence[Record], trainings: Trainings) -> Iterator[tuple[int, float, float]]:
    """Yield each step that all seeds evaluated, with their mean work, parents' included, and their mean score."""
    curves = []
    for record in seeds:
        training, total = record.training, total_work(record, trainings)
        if training is None or total is None:
            return
        before = total - (training.work_seconds or 0)
        curves.append({point.step: (before + point.work_seconds, point.score) for point in training.curve})
    for step in sorted(set.intersection(*map(set, curves)) if curves else ()):
        work, scores = zip(*(curve[step] for curve in curves), strict=True)
        yield step, fmean(work), fmean(scores)


def training_cost(row: ScoreRow) -> float:
    """Return a row's work, or its device time if a record has no work. That of an untrained row is 0."""
    return row.work_seconds or row.total_seconds or row.seconds or 0


def answer_tokens(row: ScoreRow) -> float:
    return (row.prompt_tokens or 0) + (row.reply_tokens or 0)


def saving(run: RunScores, best: RunScores, rows: dict[RunScores, ScoreRow]) -> str | None:
    """Say what makes a run clearly cheaper than the best, if anything does."""
    row, leader = rows[run], rows[best]
    ours, theirs = training_cost(row), training_cost(leader)
    if row.model is None:
        return "needs no language model" if leader.model else None
    if ours:
        is_less = CHEAPER * ours <= theirs and theirs - ours >= LEAST_SAVING and not row.cost_caveat
        return f"took {ours / theirs:.0%} of the training" if is_less else None
    if theirs:
        requests = requests_to_pay_back(best, run, rows) or math.inf
        return "needs no training" if row.model != SERVED and requests > FEW_REQUESTS else None
    is_shorter = row.model == leader.model and 0 < CHEAPER * answer_tokens(row) <= answer_tokens(leader)
    return f"takes {answer_tokens(row) / answer_tokens(leader):.0%} of the tokens" if is_shorter else None


def requests_to_pay_back(trained: RunScores, prompted: RunScores, rows: dict[RunScores, ScoreRow]) -> int | None:
    """Return after how many requests a training has saved its own work, against a longer prompt or a dearer model.

    An answer costs its share of the evaluation's work. On one model, the tokens give the ratio, without timing noise.
    """
    row, rival = rows[trained], rows[prompted]
    ours, theirs = (fmean(_work(seed, "eval") for seed in run.records.values()) for run in (trained, prompted))
    if row.model == rival.model:
        is_longer = (rival.prompt_tokens or 0) > (row.prompt_tokens or math.inf)
        theirs = ours * answer_tokens(rival) / answer_tokens(row) if is_longer else ours
    if rival.model == SERVED or not training_cost(row) or theirs <= DEARER_ANSWER * ours:
        return None
    return round_up(max(1, training_cost(row) * row.items / (theirs - ours)))
