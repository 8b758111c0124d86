"""The race stage: times the candidates of one round, and decides on the next. It is never shown a test score."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from tuneproof.durations import budget_text, time_text
from tuneproof.errors import InputError
from tuneproof.proof.evidence import read_steps
from tuneproof.proof.verdict import VERDICT, Verdict
from tuneproof.stages.item_scores import item_scores
from tuneproof.stages.race import PACE, RACE, Pace, Race, Result, Timing, Timings, Work
from tuneproof.stages.receipts import read_receipt, require_intact
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.stage import RaceStage
from tuneproof.tuning.race import LEEWAY, decide, least_budget
from tuneproof.workers.contract import Outputs, Reporter

TOO_LITTLE = {
    *("no_reward_variance", "too_little_signal", "no_gradient"),
    *("weights_unchanged", "too_little_change", "no_effect", "inconclusive"),
}


def run(stage: RaceStage, progress: Reporter) -> Outputs:
    before = Race.read(stage.inputs["previous"] / RACE) if "previous" in stage.inputs else None
    if not (stage.folder / PACE).exists():
        Timings(timings=list(map(_timing, stage.work))).write(stage.folder / PACE)
    results = [*before.results] if before else []
    number = 1 + max((result.round for result in results), default=0)
    for work, timing in zip(stage.work, Timings.read(stage.folder / PACE).timings, strict=True):
        score = None if work.when.have_failed() else round(_scores(work.evaluation).score, 6)
        ending = {"score": score, "did_too_little": _did_too_little(work)}
        results.append(Result(candidate=work.candidate, round=number, **ending, **dict(timing)))
    evaluations = zip(results, [*stage.evaluations, *(work.evaluation for work in stage.work)], strict=True)
    items = {
        result.candidate: item_scores(_scores(folder)) for result, folder in evaluations if result.score is not None
    }
    if not before and (least := least_budget(stage.rules, results, items)) > LEEWAY * stage.rules.budget:
        enough = budget_text(least / stage.rules.share)
        raise InputError(
            f"budget: at the pace of this machine, a fair try for each run takes {enough}. Set "
            f'`budget = "{enough}"` or more, or remove a run. What has been trained is kept.'
        )
    race = decide(stage.rules, before, results, items)
    race.write(stage.folder / RACE)
    for line in _news(race):
        progress.say(line)
    return Outputs([PACE, RACE], chosen=0)


def _did_too_little(work: Work) -> bool:
    verdicts = [Verdict.read(proof / VERDICT) for _, proof in work.when.proofs if read_receipt(proof)]
    codes = {reason.code for verdict in verdicts for reason in verdict.reasons}
    return bool(codes) and codes <= TOO_LITTLE


def _scores(evaluation: Path) -> Scores:
    require_intact(evaluation)
    return Scores.read(evaluation / SCORES)


def _timing(work: Work) -> Timing:
    """Sum up the stages' receipts. A stage that was blocked has none."""
    parts, charged = dict.fromkeys(Pace.model_fields, 0.0), 0.0
    for folder, part in work.stages.items():
        if not (receipt := read_receipt(folder)):
            continue
        seconds, steps = receipt.cost.seconds, list[float]()
        if part == "training":
            # A training's time includes the steps that it went on from. Its first steps are slow, and say little.
            seconds, steps = work.cards * seconds, [work.cards * step.seconds for step in read_steps(folder)]
            parts["step"] += fmean(steps[len(steps) // 2 :] or [0])
            parts["setup"] += max(0, seconds - sum(steps))
        elif part == "sampling":
            parts["step"] += seconds / work.candidate.steps
        else:
            parts[part] += seconds
        parts["setup"] += receipt.cost.start_seconds
        if folder not in work.shared:
            charged += receipt.cost.start_seconds + seconds - sum(steps[: work.resumed])
    return Timing(pace=Pace(**{part: round(seconds, 4) for part, seconds in parts.items()}), seconds=round(charged, 2))


def _news(race: Race) -> Iterator[str]:
    """Say how much time is gone, how the runs stand on the validation split, and what comes next."""
    gone = sum(result.seconds for result in race.results)
    yield f"{time_text(gone)} of {time_text(race.budget)} spent. " + ("" if race.ordered else "Scoring the winners.")
    for standing in sorted(race.standings, key=lambda standing: -(standing.score or 0)):
        best = f"{standing.score:.1%} with {standing.leader}" if standing.leader and standing.score is not None else ""
        ordered = [candidate for candidate in race.ordered if candidate.run == standing.run]
        if ordered and ordered[0].is_final:
            state = f"next, the winner: {ordered[0]}, seed {', '.join(str(final.seed) for final in ordered)}"
        elif ordered:
            state = f"next: {'; '.join(map(str, ordered))}"
        else:
            state = {"racing": "waits for what it builds on", "rejected": "rejected"}.get(standing.ending, "")
        yield f"  {standing.run}: {'. '.join(filter(None, [best, state]))}"
