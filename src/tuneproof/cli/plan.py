"""`tuneproof plan` shows what would run, why, and what it would take."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.config.site import THIS_MACHINE, Site
from tuneproof.planning.changes import Change, History
from tuneproof.planning.estimates import Estimate, Estimator
from tuneproof.planning.jobs import threads_per_stage
from tuneproof.planning.placement.fit import Fit
from tuneproof.planning.plan import AN_ESTIMATE
from tuneproof.records.turnover import Turnover, turnovers
from tuneproof.stages.recipes import DataRecipe
from tuneproof.stages.stage import PlacedStage, Stage, State
from tuneproof.stages.store import Store
from tuneproof.storage import Frozen
from tuneproof.workflow.cautions import warn_of_data
from tuneproof.workflow.profiles import read_profile
from tuneproof.workflow.rounds import Rounds

SHOWN = 12


class PlanLine(NamedTuple):
    stage: Stage
    state: State
    is_estimate: bool
    changes: Sequence[Change] = ()
    is_by_version: bool = False
    """If set, the stage runs again only because tuneproof's own code changed."""
    estimate: Estimate | None = None
    fit: Fit | None = None
    turnover: Turnover | None = None


class Total(Frozen):
    tokens: int
    seconds: int | None
    """Time on the clock, with stages side by side."""
    memory_mb: int | None
    cost: float | None


def estimated_plan(file: Path, results: Path, site: Site = THIS_MACHINE) -> tuple[list[PlanLine], Total]:
    rounds = Rounds(file, results, site)
    plan, surveys = rounds.plan, rounds.surveys
    cores = site.cores()
    threads = cores if site.is_cluster else threads_per_stage(plan, cores)  # A queue promises no job side by side.
    history, estimator = History(Store(plan.results)), Estimator(surveys, threads, site)
    lines = []
    for stage, state in plan.states():
        why = history.explain(stage)  # A finished stage may be the reason for a later one's change.
        if state == "todo":
            lines.append(
                PlanLine(stage, state, plan.is_estimate(stage), *why, estimator.estimate(stage), estimator.fit(stage))
            )
        else:
            lines.append(PlanLine(stage, state, plan.is_estimate(stage)))
    changed = turnovers(plan)
    lines = [line._replace(turnover=changed.get(line.stage.folder)) for line in lines]
    expected = {line.stage.folder: line.estimate for line in lines if line.estimate}
    total = _total(list(expected.values()), cores // threads, plan.price_per_hour)
    if racing := [planned.race for planned in plan.races if planned.race.ordered]:  # It has yet to choose most stages.
        seconds = round(sum(max(0, race.budget - sum(result.seconds for result in race.results)) for race in racing))
        total = total.replace(seconds=seconds, cost=_price(seconds, plan.price_per_hour))
    return lines, total


def show_plan(file: Path, results: Path, as_json: bool, profile: str | None) -> None:
    lines, total = estimated_plan(file, results, read_profile(profile).site)
    warn_of_data(line.stage for line in lines if line.state == "todo")
    if as_json:
        print(json.dumps({"format": 1, "stages": list(map(line_as_json, lines)), "estimate": total.plain()}, indent=1))
        return
    model, width = None, max(len(str(line.stage.label)) for line in lines)
    for stage, state, is_estimate, changes, is_by_version, estimate, fit, _ in lines:
        if stage.label.model != model:
            print(f"\n{(model := stage.label.model)}")
        notes = [f"round {stage.round}"] if stage.round else []
        notes += [_amounts(estimate)] if estimate else []
        notes += [str(fit)] if fit else []
        notes += ["tuneproof's own version changed"] if is_by_version else map(_describe, changes)
        notes += [AN_ESTIMATE] if is_estimate else []
        name = f"{state:<9}{stage.recipe.kind:<7}{stage.label!s:<{width}}"
        print(f"{name}  {stage.recipe.fingerprint[:SHOWN]}  {'; '.join(notes)}".rstrip())
    print("\n" + ", ".join(f"{count} {state}" for state, count in Counter(line.state for line in lines).items()))
    for line in lines:
        if line.turnover:
            print(_came_and_went(line.stage, line.turnover))
    for reason, count in Counter(filter(None, (_why_no_vllm(line.stage) for line in lines))).items():
        print(f"{count} stages sample without vLLM: {reason}.")
    if outdated := sum(line.is_by_version for line in lines):
        print(
            f"{outdated} stages run again only because this version of tuneproof may compute them differently, not "
            "because of an edit of yours. Earlier adapters are kept: `verify` and `export` take them by their folders."
        )
    if misfits := sum(line.fit.fits is False for line in lines if line.fit):
        print(f"{misfits} of the stages to do would not fit the card.")
    if any(line.estimate for line in lines):
        cost = "" if total.cost is None else f", costing {total.cost:.2f}"
        unknown = " Time and memory are unknown without the model's config.json." if total.seconds is None else ""
        print(f"Estimate: {_amounts(total)}{cost}.{unknown}")


def _came_and_went(stage: Stage, turnover: Turnover) -> str:
    text = (
        f"{stage.label} has {turnover.items:,} items. Since the last run, {turnover.came:,} came and "
        f"{turnover.went:,} went, and the gold of {turnover.new_golds:,} changed."
    )
    recipe = stage.recipe
    is_a_count = isinstance(recipe, DataRecipe) and recipe.held_out and not isinstance(recipe.held_out_size, float)
    if is_a_count and turnover.came and turnover.went:
        text += f" With a fraction as `{stage.label.split}_size`, later rows would replace none."
    return text


def _why_no_vllm(stage: Stage) -> str | None:
    return stage.placement.why_no_vllm if isinstance(stage, PlacedStage) else None


def _total(estimates: list[Estimate], side_by_side: int, price_per_hour: float | None) -> Total:
    tokens = sum(estimate.tokens for estimate in estimates)
    if any(estimate.seconds is None for estimate in estimates):
        return Total(tokens=tokens, seconds=None, memory_mb=None, cost=None)
    times = [estimate.seconds or 0 for estimate in estimates]
    seconds = max([sum(times) // side_by_side, *times])
    memory = sum(sorted((estimate.memory_mb or 0 for estimate in estimates), reverse=True)[:side_by_side])
    return Total(tokens=tokens, seconds=seconds, memory_mb=memory, cost=_price(seconds, price_per_hour))


def _price(seconds: int, price_per_hour: float | None) -> float | None:
    return None if price_per_hour is None else round(price_per_hour * seconds / 3600, 4)


def line_as_json(line: PlanLine) -> dict[str, Any]:
    return {
        "kind": line.stage.recipe.kind,
        **line.stage.label.model_dump(),
        "fingerprint": line.stage.recipe.fingerprint,
        "state": line.state,
        "is_estimate": line.is_estimate,
        "path": str(line.stage.folder),
        "changed": [change.plain() for change in line.changes],
        "why_no_vllm": _why_no_vllm(line.stage),
        "because_of_version": line.is_by_version,
        "estimate": line.estimate and line.estimate.model_dump(),
        "fit": line.fit and line.fit.plain(),
        "turnover": line.turnover and line.turnover.plain(),
    }


def _amounts(estimate: Estimate | Total) -> str:
    tokens = f"~{float(f'{estimate.tokens:.2g}'):,.0f} tokens"
    if estimate.seconds is None or estimate.memory_mb is None:
        return tokens
    return f"{tokens}, {as_duration(estimate.seconds)}, {estimate.memory_mb / 1024:.1f} GiB"


def as_duration(seconds: int) -> str:
    return f"{seconds} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def _describe(change: Change) -> str:
    if change.is_of_code:
        return "tuneproof's own version changed"
    if change.field == "candidates" or (_is_digest(change.before) and _is_digest(change.after)):
        return f"{change.field} changed"
    return f"{change.field}: {json.dumps(change.before)} -> {json.dumps(change.after)}"


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[0-9a-f]{64}", value))
