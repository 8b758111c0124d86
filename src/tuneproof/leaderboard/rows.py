"""Makes each task's rows, comparisons and transfer scores, and the average across tasks, for board.py."""

from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any, Literal

import numpy as np

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.run_scores import RunScores, TaskRuns
from tuneproof.leaderboard.schema import LOCAL, SERVED, Average, Comparison, ScoreRow, Transfer
from tuneproof.leaderboard.stats.comparisons import ByTask, Contest, Standing
from tuneproof.leaderboard.stats.costs import (
    Trainings,
    device_seconds,
    lacks_a_teachers_work,
    mean_curve,
    total_seconds,
    total_work,
)
from tuneproof.leaderboard.stats.statistics import Lift
from tuneproof.leaderboard.stats.warnings import warnings_for
from tuneproof.records.files import CurvePoint
from tuneproof.stages.scores import Probing

DIGITS = 6
NO_TEACHERS_WORK = "Its cost leaves out the making of its teacher, which this pipeline did not train."


def rounded(value: float) -> float:
    """Round a number so that a table has the same bytes on every machine."""
    return round(float(value), DIGITS) + 0.0


def score_row(run: RunScores, runs: TaskRuns, contest: Contest, trainings: Trainings) -> ScoreRow:
    """Return the row of one of a task's `runs`."""
    entry, label = run.entry, run.entry.label
    seeds = [record.scores for record in run.records.values() if record.scores]
    trained = [record for record in run.records.values() if record.training]
    compared = _lift_fields("lift", Lift(0, 0, 0, None)) if label.run == BASE else {}
    base, parent = _base_of(run, runs), runs.get((label.model, entry.parent))
    if base and run is not base and (pair := run.paired_with(base)):
        differences = np.array([grades - pair[1].grades[None] for grades in pair[0].grades.values()])
        compared = _lift_fields("lift", contest.lift(run, base))
        compared["gained"] = rounded((differences > 0).sum(axis=1).mean())
        compared["lost"] = rounded((differences < 0).sum(axis=1).mean())
        compared["lift_caveat"] = _format_caveat(base) if compared["lift"] > 0 else None
    if parent:
        compared |= _lift_fields("parent_lift", contest.lift(run, parent))
    return ScoreRow(
        task=label.task,
        model=answering_model(run, runs),
        pipeline_model=label.model,
        measure=run.measure,
        run=str(label.run),
        method=entry.method,
        role=entry.role,
        variant=label.variant,
        verdict=_verdict(run),
        score=rounded(run.score),
        parent=entry.parent,
        items=len(next(iter(run.scores.values()))),
        seeds=run.seeds,
        seeds_planned=run.planned if run.seeds else 0,
        seeds_rejected=run.rejected,
        truncated=_mean(seed.truncated for seed in seeds),
        unparsed=_mean(seed.unparsed for seed in seeds),
        pass_at={k: rounded(fmean(seed.pass_at[k] for seed in seeds)) for k in seeds[0].pass_at},
        probing={kind: _mean_probing([seed.probing[kind] for seed in seeds]) for kind in seeds[0].probing},
        classes={name: rounded(fmean(seed.classes[name].score for seed in seeds)) for name in seeds[0].classes},
        tokens=_mean(sum(each.training.tokens for each in record.rounds if each.training) for record in trained),
        seconds=_mean(map(device_seconds, trained)),
        total_seconds=_mean(total_seconds(record, trainings) for record in trained),
        peak_memory_mb=max((record.cost["train"].peak_memory_mb for record in trained), default=None),
        fingerprint=entry.train or entry.eval,
        records=list(run.records),
        seed_scores=list(map(rounded, run.seed_scores.values())),
        warnings=warnings_for(run, runs),
        work_seconds=_mean(total_work(record, trainings) for record in trained),
        cost_caveat=NO_TEACHERS_WORK if any(lacks_a_teachers_work(seed, trainings) for seed in trained) else None,
        curve=[
            CurvePoint(step=step, work_seconds=rounded(work), score=rounded(score))
            for step, work, score in mean_curve(trained, trainings)
        ],
        kept_steps=[step for record in trained if record.training and (step := record.training.kept_step) is not None],
        prompt_tokens=_mean(seed.tokens.prompt for seed in seeds if seed.tokens),
        reply_tokens=_mean(seed.tokens.reply for seed in seeds if seed.tokens),
        training_data=_training_data(run),
        left_out=len(seeds[0].left_out),
        date=max((record.day for record in run.records.values() if record.day), default=None),
        **contest.standings.get(run, Standing())._asdict(),
        **compared,
    )


def _training_data(run: RunScores) -> Literal["known", "partly known", "unknown"] | None:
    if run.seen:
        return "known" if run.seen.is_complete else "partly known"
    return "unknown" if run.entry.role == "imported" else None


def _model_of(run: RunScores) -> dict[str, Any]:
    """Return the recipe of the model that a run prompts, adapts or was merged into."""
    recipe = next(iter(run.records.values())).recipes["eval"]
    return recipe.get("merged_from") or recipe.get("model", {})


def _base_of(run: RunScores, runs: TaskRuns) -> RunScores | None:
    """Return the run that a lift is measured from. What was trained elsewhere, on another model, has none."""
    base = runs.get((run.entry.label.model, BASE))
    is_imported = run.entry.role == "imported" or run.entry.method == "import"
    return None if base and is_imported and _model_of(run) != _model_of(base) else base


def answering_model(run: RunScores, runs: TaskRuns) -> str | None:
    """Name the model that gives a run's replies. Records do not name a competitor's local or served model."""
    label, base = run.entry.label, runs.get((run.entry.label.model, BASE))
    model, usual = _model_of(run), _model_of(base or run)
    if label.model is None or run.entry.train or (base and model == usual):
        return label.model
    if "served" in model:
        return SERVED
    return model.get("id") or (LOCAL if base else label.model)


def _format_caveat(base: RunScores) -> str | None:
    scores = next(iter(base.records.values())).scores
    assert scores
    if (scores.unparsed or 0) > 0.5:
        return f"The lift is mostly format: {scores.unparsed:.0%} of the base model's replies are unparsed."
    if (scores.truncated or 0) > 0.5:
        return f"The lift may be mostly format: {scores.truncated:.0%} of the base model's replies were cut off."
    return None


def _verdict(run: RunScores) -> Literal["proved", "partly proved", "not proved", "not trained"]:
    if not run.entry.train:
        return "not proved" if run.entry.role == "imported" else "not trained"
    return "proved" if run.is_complete else "partly proved"


def comparison(a: RunScores, b: RunScores, runs: TaskRuns, contest: Contest) -> Comparison | None:
    """Return a minus b, or None if they have no items or no seed in common."""
    if (lift := contest.lift(a, b)) is None:
        return None
    low, high = rounded(lift.low), rounded(lift.high)
    return Comparison(
        task=a.entry.label.task,
        a=str(a.entry.label.run),
        b=str(b.entry.label.run),
        a_model=answering_model(a, runs),
        b_model=answering_model(b, runs),
        difference=rounded(lift.value),
        interval=(low, high),
        significant=low > 0 or high < 0,
    )


def transfer_row(run: RunScores, tested: TaskRuns) -> Transfer:
    """Return a run's score on another task, whose own runs are `tested`."""
    label = run.entry.label
    base = _base_of(run, tested)
    return Transfer(
        **label.model_dump(exclude={"split", "seed"}) | {"model": answering_model(run, tested)},
        score=rounded(run.score),
        measure=run.measure,
        seeds=run.seeds,
        seeds_planned=run.planned if run.seeds else 0,
        records=list(run.records),
        **_lift_fields("lift", Contest([run, base]).lift(run, base) if base else None),
    )


def _lift_fields(name: str, lift: Lift | None) -> dict[str, Any]:
    if lift is None:
        return {}
    shown = lift._replace(low=rounded(lift.low), high=rounded(lift.high))
    fields = {
        name: rounded(lift.value),
        f"{name}_interval": (shown.low, shown.high),
        f"{name}_significant": shown.is_significant,
    }
    return fields if lift.p is None else fields | {f"{name}_p": float(f"{lift.p:.4g}")}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return rounded(fmean(known)) if known else None


def _mean_probing(seeds: list[Probing]) -> Probing:
    success = rounded(fmean(seed.success for seed in seeds))
    return Probing(success=success, first_turn=_mean(seed.first_turn for seed in seeds))


def averages(tasks: dict[str, TaskRuns], weights: dict[str, float]) -> Iterator[Average]:
    """Yield the weighted average of each run that has all its scores on every task with a weight, best first."""
    weighted = {task: weight for task, weight in weights.items() if weight}
    if len(weighted) < 2 or weighted.keys() - tasks.keys():
        return
    first_task = tasks[next(iter(weighted))]
    complete: dict[RunScores, ByTask] = {}
    for key, run in first_task.items():
        if all(key in tasks[task] and tasks[task][key].is_complete for task in weighted):
            complete[run] = tuple(tasks[task][key] for task in weighted)
    shares = list(weighted.values())
    scores = {run: rounded(fmean([task.score for task in complete[run]], shares)) for run in complete}
    contest = Contest(sorted(scores, key=lambda run: (-scores[run], str(run.entry.label.run))), complete, shares)
    # No run must come first merely because those that might beat it lack a task.
    entered = {key for task in weighted for key, run in tasks[task].items() if run.is_ranked}
    rivals = {run.entry.label.run for run in contest.ranked} - {BASE}
    is_contest = len(rivals) > 1 or 1 < len(contest.ranked) == len(entered)
    for run in contest.runs:
        base = _base_of(run, first_task)
        yield Average(
            model=answering_model(run, first_task),
            run=str(run.entry.label.run),
            score=scores[run],
            **(contest.standings.get(run, Standing()) if is_contest else Standing())._asdict(),
            **_lift_fields("lift", contest.lift(run, base) if base and base in complete and run is not base else None),
        )
