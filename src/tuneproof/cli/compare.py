"""`tuneproof compare` prints the paired difference between two runs, where they differ, and whether it is enough."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.errors import Exit, InputError
from tuneproof.leaderboard.items import Item, NothingToCompare, ScoredRun, rows_by_item
from tuneproof.leaderboard.pairing import Pair, pair_runs, size_of_test_set, unscored_namesakes
from tuneproof.leaderboard.render.items import item_block, reply_fields
from tuneproof.leaderboard.render.phrases import lift_text
from tuneproof.leaderboard.render.tables import Cell, TextTable
from tuneproof.leaderboard.render.terminal import console_for, print_table
from tuneproof.leaderboard.rows import rounded
from tuneproof.leaderboard.schema import Comparison
from tuneproof.leaderboard.slices import Slice, slices_note, slices_of
from tuneproof.leaderboard.stats.requirements import Requirement, Ruling, rule
from tuneproof.leaderboard.stats.statistics import FEW_ITEMS, ROUNDING
from tuneproof.records.files import pipeline_folders
from tuneproof.records.finding import Wanted
from tuneproof.records.folders import is_abandoned, noted_owner
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.stage import BaselineStage, EvalStage
from tuneproof.streams import harmless, print_json_lines, print_lines
from tuneproof.tasks.contract import Scorer
from tuneproof.tasks.scoring import open_scorer

BUILT_IN_SECONDS = 30.0
UNTOLD = Ruling("cannot tell", is_settled=False)
Names = tuple[str, str]


class SliceDifference(NamedTuple):
    """It has no figures if the metric means nothing on its items."""

    of: Slice
    a: float | None = None
    b: float | None = None
    compared: Comparison | None = None


def compare_runs(
    results: Path,
    first: Wanted,
    second: Wanted,
    as_json: bool,
    by: str | None = None,
    require: Requirement | None = None,
) -> int:
    """Print the comparison, and return the exit code. With `require`, only a comparison that meets it gives 0."""
    try:
        pair = pair_runs(results, first, second, _open_grader)
    except NothingToCompare as error:
        if not require:
            raise
        text = f"Failed: cannot tell. {error}"
        print_json_lines([{"format": 1, "require": _ruling_as_json(require, UNTOLD, text)}] if as_json else [])
        print(harmless(text), file=sys.stderr if as_json else sys.stdout)
        return Exit.REJECTED
    for found, graded in zip(pair.found, (pair.a, pair.b), strict=True):
        if graded.remark:
            print(harmless(f"note: {found.title}: {graded.remark}"), file=sys.stderr)
    names, differing = _names(pair, first, second), _differing(pair)
    gained = sum(ours.score > theirs.score for ours, theirs in differing)
    slices = [] if by is None else _slice_differences(pair, by)
    ruling, verdict = Ruling("met"), ""
    if require and (doubt := next(_doubts(results, pair, (first, second)), None)):
        ruling, verdict = UNTOLD, f"Failed: cannot tell. {doubt}"
    elif require:
        ruling, verdict = _ruling(pair, require, names)

    if as_json:
        rows = rows_by_item(pair.today)
        report = {"format": 1, **pair.comparison.plain(), "gained": gained, "lost": len(differing) - gained}
        report |= {"a_score": rounded(pair.a.run.score), "b_score": rounded(pair.b.run.score)}
        report |= {"counts": pair.counts._asdict(), "notes": list(_caveats(pair, names))}
        report |= {"require": _ruling_as_json(require, ruling, verdict)} if require else {}
        report |= {"by": list(map(_slice_as_json, slices))} if slices else {}
        print_json_lines([report | {"items": [_item_as_json(ours, theirs, rows) for ours, theirs in differing]}])
    else:
        if by is None:
            print_lines(_item_as_text(ours, theirs, *names) for ours, theirs in differing)
        else:
            print_table(console_for(sys.stdout), _slice_table(pair, by, slices, names))
        print_lines(map(harmless, filter(None, [*_summary(pair, names, gained, len(differing) - gained), verdict])))
    return Exit.FINE if ruling.outcome == "met" else Exit.REJECTED


def _open_grader(today: ScoredRun, grader: CodeRecipe) -> AbstractContextManager[Scorer]:
    """The user's own grader runs as the pipeline runs it, in a container if it executes the replies."""
    if not grader.content:
        return open_scorer(grader.name, BUILT_IN_SECONDS)
    from tuneproof.workflow.profiles import usual_site
    from tuneproof.workflow.rounds import Rounds

    folder = today.pipeline.folder.resolve()
    for stage in Rounds(file, folder.parent, usual_site()).plan.stages() if (file := noted_owner(folder)) else ():
        if isinstance(stage, EvalStage | BaselineStage) and stage.recipe.grader == grader:
            return open_scorer(stage.locate(grader), stage.time_limit)
    raise InputError(
        f"{today.title}: the earlier replies must be graded again, and the grader or its pipeline file has moved or "
        "changed since this run was scored. Run the pipeline again."
    )


def _names(pair: Pair, first: Wanted, second: Wanted) -> Names:
    a, b = (
        f"{'earlier ' * found.is_superseded}{found.run.entry.label.run}" if found.is_by_folder else wanted.name
        for found, wanted in zip(pair.found, (first, second), strict=True)
    )
    return ("A", "B") if a == b else (a, b)


def _differing(pair: Pair) -> list[tuple[Item, Item]]:
    """Return the items that the two score differently, the greatest gain first."""
    both = [(ours, pair.b.items[key]) for key, ours in pair.a.items.items()]
    differing = [(ours, theirs) for ours, theirs in both if abs(ours.score - theirs.score) > ROUNDING]
    return sorted(differing, key=lambda items: items[1].score - items[0].score)


def _summary(pair: Pair, names: Names, gained: int, lost: int) -> Iterator[str]:
    counts, compared, (a, b) = pair.counts, pair.comparison, names
    lacking = "" if pair.today in pair.found else " or that today's test set lacks"
    reasons = {
        f"that only {a} has{lacking}": counts.only_a,
        f"that only {b} has{lacking}": counts.only_b,
        f"that {' or '.join(name for name, run in zip(names, (pair.a, pair.b), strict=True) if run.seen)} trained on": (
            counts.trained_on
        ),
        "that have changed, and that this grader cannot grade from a stored reply": counts.ungraded,
    }
    left_out = "; ".join(f"{count:,} {why}" for why, count in reasons.items() if count)
    for name, found, graded in zip(names, pair.found, (pair.a, pair.b), strict=True):
        yield f"{name} is {found.title}, at {graded.run.score:.1%}{' on the shared items' * bool(left_out)}."
    if left_out:
        yield f"They share {counts.paired:,} items. Left out: {left_out}."
    if counts.regraded:
        yield f"The earlier replies to {counts.regraded:,} of the items were graded again, by today's golds and grader."
    yield from _caveats(pair, names)
    yield f"{a} scores higher on {gained} of {counts.paired} items, and lower on {lost}."
    lift = lift_text(compared.difference, compared.interval, compared.significant)
    yield f"{a} minus {b}: {lift}, in points of {pair.today.run.measure}, with its 95% interval."


def _caveats(pair: Pair, names: Names) -> Iterator[str]:
    for name, found in zip(names, pair.found, strict=True):
        if found.is_imported and not (found.run.seen and found.run.seen.is_complete):
            known = "only partly known" if found.run.seen else "unknown"
            yield f"What {name} trained on is {known}, so it may have seen these items."
    if pair.today.run.class_rows:
        whole, paired = (len(set(next(iter(run.class_rows.values())).gold)) for run in (pair.today.run, pair.a.run))
        if paired < whole:
            yield f"The shared items have only {paired} of today's {whole} classes, so the others do not count."


def _doubts(results: Path, pair: Pair, named: tuple[Wanted, Wanted]) -> Iterator[str]:
    """Yield the reasons why the pair may not stand for the runs that the gate is meant for."""
    for wanted, found in zip(named, pair.found, strict=True):
        for unscored in unscored_namesakes(results, wanted, found):
            text = f"{unscored.entry.label} {'was rejected' if unscored.reasons else 'has no score'}"
            remedy = "Mend it, or leave it out with --seed, --model, --task or --results."
            yield f"{text}, and no other seed or run of its name can stand for it. {remedy}"
        if found.listed.is_abandoned and not (found.is_by_folder or all(map(is_abandoned, pipeline_folders(results)))):
            why = "is left over from a pipeline file that is gone, or goes by another name now"
            yield f"{found.title} {why}. Name a current run, or that pipeline's folder with --results."
    paired, whole = pair.counts.paired, size_of_test_set(pair.today)
    if paired < min(FEW_ITEMS, whole / 2):
        yield f"{paired} items cannot stand for today's {whole:,}. It takes {FEW_ITEMS}, or half of them."


def _ruling(pair: Pair, require: Requirement, names: Names) -> tuple[Ruling, str]:
    """Return the ruling, and a line that says it."""
    margin, (a, b) = pair.today.pipeline.manifest.margin, names
    ruling, points = rule(pair.difference, require, margin / 100), f"{margin:g} point{'s' * (margin != 1)}"
    claim = f"better than {b}" if require == "better" else f"at most {points} worse than {b}"
    if ruling.outcome == "met" and rule(pair.on_all_seeds(), require, margin / 100).outcome != "met":
        text = f"{a} is {claim} on the seeds that both have, but not on all their seeds"
        return UNTOLD, f"Failed: cannot tell. {text}. Give both the same `seeds`, or name one --seed."
    if ruling.outcome == "met":
        return ruling, f"Passed: {a} is {claim}."
    if ruling.is_settled:
        return ruling, f"Failed: {a} is worse than {b}{f', by more than {points}' * (require == 'no-worse')}."
    text = f"cannot tell whether {a} is {claim}"
    if ruling.outcome == "worse":
        text = f"{a} is worse than {b}, perhaps by more than {points}"
    if not (size := ruling.needed):
        return ruling, f"Failed: {text}. At this difference, no practical number of items would settle it."
    seeds = f" and {size.seeds} seeds" * (size.seeds > pair.difference.seeds)
    result = "let it pass" if ruling.would_pass else "show that it falls short"
    return ruling, f"Failed: {text}. At this difference, about {size.items:,} shared items{seeds} would {result}."


def _ruling_as_json(require: Requirement, ruling: Ruling, text: str) -> dict[str, Any]:
    needed = ruling.needed and ruling.needed._asdict()
    return {"requirement": require, "outcome": ruling.outcome, "needed": needed, "text": text}


def _slice_differences(pair: Pair, column: str) -> list[SliceDifference]:
    """Return the difference on each value of the column in today's rows, the greatest loss first."""
    found = []
    for each in slices_of(pair.today, pair.a.items, column):
        a, b, compared = pair.on_items(set(each.ids))
        found.append(
            SliceDifference(each, rounded(a.score), rounded(b.score), compared) if compared else SliceDifference(each)
        )
    return sorted(found, key=lambda each: (each.of.value is None, each.compared.difference if each.compared else 2))


def _slice_table(pair: Pair, column: str, slices: list[SliceDifference], names: Names) -> TextTable:
    rows = []
    for each, a, b, compared in slices:
        figures = [Cell("")] * 3
        if compared:
            lift = lift_text(compared.difference, compared.interval, compared.significant)
            figures = [Cell(f"{a:.1%}", a), Cell(f"{b:.1%}", b), Cell(lift)]
        rows.append([Cell(each.name), Cell(f"{len(each.ids):,}", len(each.ids)), *figures])
    note = slices_note(pair.a.run, [each.of for each in slices])
    return TextTable("", [column, "Items", *names, "Difference"], rows, note)


def _slice_as_json(each: SliceDifference) -> dict[str, Any]:
    compared = each.compared.plain() if each.compared else {}
    figures = {key: compared.get(key) for key in ("difference", "interval", "significant")}
    return each.of.plain() | {"a_score": each.a, "b_score": each.b} | figures


def _item_as_json(ours: Item, theirs: Item, rows: dict[str, dict[str, Any]]) -> dict[str, object]:
    return (theirs if ours.prompt is None else ours).plain(rows) | {"a": ours.outcome, "b": theirs.outcome}


def _item_as_text(ours: Item, theirs: Item, our_name: str, their_name: str) -> str:
    heading = f"{our_name} {ours.score:.3g}, {their_name} {theirs.score:.3g}"
    replies = reply_fields(ours, our_name) + reply_fields(theirs, their_name)
    return item_block(heading, theirs if ours.prompt is None else ours, replies)
