"""`tuneproof compare` prints the paired difference between two runs, and the items on which they differ."""

import sys
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.leaderboard.items import Item, ScoredRun, read_items, scored_runs
from tuneproof.leaderboard.render.items import item_block, reply_fields
from tuneproof.leaderboard.render.tables import lift_text
from tuneproof.leaderboard.rows import comparison
from tuneproof.leaderboard.stats.comparisons import Contest
from tuneproof.leaderboard.stats.statistics import ROUNDING
from tuneproof.records.finding import Wanted, likeliest_scores
from tuneproof.streams import harmless, print_json_lines, print_lines


def compare_runs(results: Path, first: Wanted, second: Wanted, as_json: bool) -> None:
    a, b = _pair(results, first, second)
    # The difference is paired by seed, so the items leave out a seed that the other run lacks.
    (a_items, a_remark), (b_items, b_remark) = read_items(_paired(a, b)), read_items(_paired(b, a))
    for found, remark in ((a, a_remark), (b, b_remark)):
        if remark:
            print(harmless(f"note: {found.title}: {remark}"), file=sys.stderr)
    by_id = {item.id: item for item in b_items}
    differing = [(item, by_id[item.id]) for item in a_items if abs(item.score - by_id[item.id].score) > ROUNDING]
    differing.sort(key=lambda pair: pair[1].score - pair[0].score)
    gained = sum(ours.score > theirs.score for ours, theirs in differing)

    runs = a.pipeline.tasks[a.run.entry.label.task]
    contest = Contest(dict.fromkeys([*runs.values(), a.run, b.run]))
    compared = comparison(a.run, b.run, runs, contest)
    assert compared
    if as_json:
        counts = {"gained": gained, "lost": len(differing) - gained}
        items = [_item_as_json(ours, theirs) for ours, theirs in differing]
        print_json_lines([{"format": 1, **compared.plain(), **counts, "items": items}])
        return
    names = ("A", "B") if first.name == second.name else (first.name, second.name)
    print_lines(_item_as_text(ours, theirs, *names) for ours, theirs in differing)
    lift = lift_text(compared.difference, compared.interval, compared.significant)
    summary = [
        *(f"{name} is {found.title}, at {found.run.score:.1%}." for name, found in zip(names, (a, b), strict=True)),
        f"{names[0]} scores higher on {gained} of {len(a_items)} items, and lower on {len(differing) - gained}.",
        f"{names[0]} minus {names[1]}: {lift}, in points, with its 95% interval.",
    ]
    print_lines(map(harmless, summary))


def _pair(results: Path, first: Wanted, second: Wanted) -> tuple[ScoredRun, ScoredRun]:
    firsts, seconds = scored_runs(results, first), scored_runs(results, second)
    pairs = [
        (a, b)
        for a in firsts
        for b in seconds
        if a.folder == b.folder
        and a.entry.label.task == b.entry.label.task
        and firsts[a].run.minus(seconds[b].run) is not None
    ]
    if not pairs:
        raise InputError(
            f"{next(iter(firsts)).title} and {next(iter(seconds)).title} have no test set and seed in common, so they "
            "cannot be paired. Name two runs of one task."
        )
    a, b = likeliest_scores(pairs)
    # A pair's interval draws on the other runs, so both must be among one reading of the pipeline.
    pipeline = firsts[a].pipeline
    (run,) = (run for run in pipeline.scored if run.entry == seconds[b].run.entry)
    return firsts[a], ScoredRun(pipeline, run.with_seeds(seconds[b].run.seeds))


def _paired(found: ScoredRun, other: ScoredRun) -> ScoredRun:
    return found._replace(run=found.run.with_seeds(other.run.seeds))


def _item_as_json(ours: Item, theirs: Item) -> dict[str, object]:
    item = theirs if ours.prompt is None else ours
    return {"id": item.id, "prompt": item.prompt, "answer": item.answer, "a": ours.outcome, "b": theirs.outcome}


def _item_as_text(ours: Item, theirs: Item, our_name: str, their_name: str) -> str:
    heading = f"{our_name} {ours.score:.3g}, {their_name} {theirs.score:.3g}"
    replies = reply_fields(ours, our_name) + reply_fields(theirs, their_name)
    return item_block(heading, theirs if ours.prompt is None else ours, replies)
