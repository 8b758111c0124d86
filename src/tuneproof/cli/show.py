"""`tuneproof show` prints a run's test items with its replies and grades, which classes it confuses, and where."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuneproof.config.pipeline import BASE
from tuneproof.errors import InputError
from tuneproof.leaderboard.items import Item, ScoredRun, read_items, rows_by_item, scored_runs
from tuneproof.leaderboard.render.items import answer_text, item_block, reply_fields
from tuneproof.leaderboard.render.page.render import render_items
from tuneproof.leaderboard.render.tables import Cell, TextTable
from tuneproof.leaderboard.render.terminal import console_for, print_table
from tuneproof.leaderboard.rows import rounded
from tuneproof.leaderboard.slices import Slice, is_measured, slices_note, slices_of
from tuneproof.leaderboard.stats.statistics import score_interval
from tuneproof.records.files import superseded_records
from tuneproof.records.finding import Wanted, likeliest_scores
from tuneproof.records.measures import measure_of
from tuneproof.storage import write_atomically
from tuneproof.streams import harmless, print_json_lines, print_lines, short_path
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.metrics import BALANCED_ACCURACY, NO_CLASS, class_counts

OTHER = "(no class)"
MOST_COLUMNS = 20
"""With more classes than this, the confusions are listed, because a matrix would not fit."""
WIDEST_HEADINGS = 60
"""If the names of the classes take more characters than this, the matrix numbers its columns."""
MOST_RIVALS = 6
"""The page holds the replies of this many other runs, to compare with."""


class SliceScore(NamedTuple):
    """It has no score if the metric means nothing on its items."""

    of: Slice
    score: float | None = None
    interval: tuple[float, float] | None = None


def show_items(
    results: Path, wanted: Wanted, only_wrong: bool, as_json: bool, page: Path | None, by: str | None = None
) -> None:
    """With `by`, a score for each value of that column takes the items' place, except on the page."""
    if by is not None and only_wrong and not page:
        raise InputError("--by scores all items, and lists none. Leave out --wrong, or add --html.")
    if page and page.exists() and (page.is_dir() or page.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"--html: {page} is there already, and is no HTML file. Name another.")
    runs = scored_runs(results, wanted)
    (chosen,) = likeliest_scores([(listed,) for listed in runs])
    found = runs[chosen]
    items, remark = read_items(found)
    slices = [] if by is None else _slice_scores(found, by)
    if all(item.prompt is None for item in items):
        raise InputError(f"{found.title} scores {found.run.score:.1%}, but its items cannot be shown. {remark}")
    if remark:
        print(harmless(f"note: {found.title}: {remark}"), file=sys.stderr)
    shown = list(filter(found.is_wrong, items)) if only_wrong else items
    if only_wrong and any(0 < reply["score"] < 1 for item in items for reply in item.replies):
        shown.sort(key=lambda item: item.score)  # With partial credit nearly all are listed, so the worst come first.
    summary, tables = _summary(found, items), [*_confusion(found, items), *_by_class(found, items)]
    by_value = [] if by is None else [_slice_table(found, by, slices)]
    if page:
        rivals = _rivals(found, wanted.seed)
        table = _item_table(f"Items with {_shortfall(found)}" if only_wrong else "Items", found, shown, rivals)
        lead = f"{summary} {remark}".strip()
        write_atomically(page, render_items(found.title, lead, [*by_value, *tables], table, list(rivals)))
        print(f"Wrote {page}", file=sys.stderr)
    if as_json and by_value:
        print_json_lines(each.of.plain() | {"score": each.score, "interval": each.interval} for each in slices)
    elif as_json:
        rows = rows_by_item(found)
        print_json_lines(item.plain(rows) | item.outcome for item in shown)
    elif not page:
        if not by_value:
            print_lines(item_block(f"score {item.score:.3g}", item, reply_fields(item, "reply")) for item in shown)
        console = console_for(sys.stdout)
        for table in by_value or tables:
            console.print(harmless(table.title), style="bold")
            print_table(console, table)
        print_lines(map(harmless, [*_history(found), f"{found.title}. {summary}"]))


def _history(found: ScoredRun) -> Iterator[str]:
    """List the run's earlier scores, each with the folder by which `compare` takes it, if that is here."""
    pipeline, store = found.pipeline, found.listed.store
    label = found.run.entry.label.replace(split=found.record.label.split)
    for _, record in superseded_records(pipeline.folder, pipeline.manifest):
        old, stage = record.label, store.find(record.fingerprint("eval"))
        is_same_run = old.replace(model=label.model, seed=label.seed, variant=label.variant) == label
        if is_same_run and record.scores and record.fingerprint("eval") != found.run.entry.eval:
            details = [
                record.day or "undated",
                f"{record.scores.score:.1%} ({measure_of(record)}) on {len(record.scores.items):,} items",
                old.model if old.model != label.model else None,
                None if old.seed is None else f"seed {old.seed}",
                short_path(stage) if stage else None,
            ]
            yield f"Earlier: {', '.join(filter(None, details))}"


def _slice_scores(found: ScoredRun, column: str) -> list[SliceScore]:
    """Return the score on each value of the column, the lowest first."""
    scores = []
    for each in slices_of(found, found.run.item_ids.split(), column):
        run = found.run.on_items(set(each.ids))
        low, high = map(rounded, score_interval(run.table, run.step))
        scores.append(SliceScore(each, rounded(run.score), (low, high)) if is_measured(run) else SliceScore(each))
    return sorted(scores, key=lambda each: (each.of.value is None, each.score is None, each.score))


def _slice_table(found: ScoredRun, column: str, scores: list[SliceScore]) -> TextTable:
    rows = []
    for each, score, interval in scores:
        figures = [Cell(""), Cell("")]
        if interval:
            figures = [Cell(f"{score:.1%}", score), Cell(f"{interval[0]:.1%} to {interval[1]:.1%}", interval[0])]
        rows.append([Cell(each.name), Cell(f"{len(each.ids):,}", len(each.ids)), *figures])
    note = slices_note(found.run, [each.of for each in scores])
    return TextTable(f"By {column}", ["Value", "Items", "Score", "95% interval"], rows, note)


def _summary(found: ScoredRun, items: list[Item]) -> str:
    run, wrong = found.run, sum(map(found.is_wrong, items))
    seeds = f", as the mean of {len(run.seeds)} seeds" if len(run.seeds) > 1 else ""
    text = f"It scores {run.score:.1%} ({run.measure}) on {len(items)} items{seeds}; {wrong} have {_shortfall(found)}."
    seen = len(run.seen.items) if run.seen else 0
    return f"{text} It trained on {seen:,} more, which are left out." if seen else text


def _shortfall(found: ScoredRun) -> str:
    return "a reply that the judge fails" if found.is_judged else "less than full marks"


def _rivals(found: ScoredRun, seed: int | None) -> dict[str, dict[str, Item]]:
    """Return, by name, the items of other runs whose replies are here: its parent, the base model, and the best."""
    entry, pipeline = found.run.entry, found.pipeline
    runs = [run for run in pipeline.scored if run.setup == found.run.setup and run.entry != entry]
    runs = [run for run in runs if run.entry.label.task == entry.label.task]
    runs.sort(key=lambda run: (run.entry.label.run not in (entry.parent, BASE), -run.score))
    rivals: dict[str, dict[str, Item]] = {}
    for run in runs:
        if len(rivals) == MOST_RIVALS:
            break
        label = run.entry.label
        name = str(label.replace(seed=None)).removeprefix(f"{label.task}/")
        name += f" of {label.model}" if label.model not in (None, entry.label.model) else ""
        with suppress(InputError):  # Another run's damaged stage is for `verify` to report.
            items, _ = read_items(ScoredRun(pipeline, run.with_seeds([own for own in run.seeds if own == seed])))
            if any(item.replies for item in items):
                rivals[name] = {item.id: item for item in items}
    return rivals


def _item_table(title: str, found: ScoredRun, items: list[Item], rivals: dict[str, dict[str, Item]]) -> TextTable:
    """Return the items, with two more columns for each rival. The page shows those of one rival at a time."""

    def outcome(item: Item | None) -> list[Cell]:
        if item is None:
            return [Cell("(it trained on this item)"), Cell("")]
        fields = reply_fields(item, "Reply")
        replies = "\n".join(f"{name}: {text}" if len(fields) > 1 else text for name, text in fields)
        return [Cell(replies), Cell(f"{item.score:.3g}", item.score, kind="wrong" if found.is_wrong(item) else "")]

    rows = []
    for item in items:
        others = [cell for rival in rivals.values() for cell in outcome(rival.get(item.id))]
        rows.append([Cell(item.prompt or ""), Cell(answer_text(item)), *outcome(item), *others])
    headings = [f"{heading} of {name}" for name in rivals for heading in ("Reply", "Score")]
    return TextTable(title, ["Prompt", "Answer", "Reply", "Score", *headings], rows)


def _classes(found: ScoredRun, items: list[Item]) -> list[str]:
    """Return the names of the classes. A metric has classes even where the record does not name them."""
    scores = next(iter(found.run.records.values())).scores
    assert scores
    if not scores.classified:
        return list(scores.classes)
    return sorted({composed(reply["answer"]) for item in items for reply in item.replies})


def _given(found: ScoredRun, reply: dict[str, Any]) -> str | None:
    """Return the class that an F1 metric counted, or else what the reply seems to give."""
    if "class" in reply:
        return reply["class"]
    # A right reply need not be its class's very name, and the user's own grader does not tell what it read.
    return composed(reply["answer"]) if found.is_right(reply) else reply.get("given", reply["completion"].strip())


def _by_class(found: ScoredRun, items: list[Item]) -> list[TextTable]:
    """Return the table of the figures that a metric of classes averages, if the task has one."""
    scores = next(iter(found.run.records.values())).scores
    if not (scores and scores.classified and (classes := _classes(found, items))):
        return []
    numbers = {name: number for number, name in enumerate(classes)}
    by_seed: dict[int | None, list[tuple[int, int, int]]] = {}
    for place, item in enumerate(items):
        for reply in item.replies:
            gold = numbers[composed(reply["answer"])]
            given = gold if found.is_right(reply) else numbers.get(reply.get("class", ""), NO_CLASS)
            by_seed.setdefault(reply["seed"], []).append((gold, given, place))
    seeds = [class_counts(*zip(*rows, strict=True)) for rows in by_seed.values()]
    columns = {"Recall": [seed.recall for seed in seeds]}
    if scores.classified.metric != BALANCED_ACCURACY:
        columns = {"Precision": [seed.precision for seed in seeds], **columns, "F1": [seed.f1 for seed in seeds]}
    means = np.mean(list(columns.values()), axis=1).T.tolist()
    rows = [
        [Cell(name), Cell(f"{round(size, 1):g}", size), *(Cell(f"{share:.1%}", share) for share in shares)]
        for name, size, shares in zip(classes, seeds[0].gold.tolist(), means, strict=True)
    ]
    note = "Each figure is the mean over the seeds." if len(seeds) > 1 else ""
    return [TextTable("Classes", ["Class", "Items", *columns], rows, note)]


def _confusion(found: ScoredRun, items: list[Item]) -> list[TextTable]:
    """Return the confusion table, if the task has classes. It counts every reply, with or without `--wrong`."""
    classes = _classes(found, items)
    counts: Counter[tuple[str, str | None]] = Counter()
    for reply in (reply for item in items for reply in item.replies):
        given = _given(found, reply)
        counts[composed(reply["answer"]), given if given in classes else None] += 1
    if not (classes and counts):
        return []
    if len(classes) > MOST_COLUMNS:
        wrong = [(gold, given, count) for (gold, given), count in counts.most_common() if gold != given]
        rows = [[Cell(gold), Cell(given or OTHER), Cell(str(count), count)] for gold, given, count in wrong]
        return [TextTable("Confusion", ["Answer", "Given", "Replies"], rows, "Only mistakes are listed.")]
    names = headings = classes
    if len("".join(classes)) > WIDEST_HEADINGS:
        headings = [str(number) for number in range(1, len(classes) + 1)]
        names = [f"{number} {name}" for number, name in zip(headings, classes, strict=True)]
    rows = [
        [Cell(name), *(Cell(str(counts[gold, given] or "."), counts[gold, given]) for given in (*classes, None))]
        for name, gold in zip(names, classes, strict=True)
    ]
    note = "A row counts the replies to the items of one class, by the class that they gave."
    return [TextTable("Confusion", ["Answer", *headings, OTHER], rows, note)]
