"""`tuneproof show` prints a run's test items with its replies and grades, and which classes it confuses."""

import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tuneproof.config.pipeline import BASE
from tuneproof.errors import InputError
from tuneproof.leaderboard.items import Item, ScoredRun, read_items, scored_runs
from tuneproof.leaderboard.render.items import answer_text, item_block, reply_fields
from tuneproof.leaderboard.render.page.render import render_items
from tuneproof.leaderboard.render.tables import Cell, TextTable
from tuneproof.leaderboard.render.terminal import console_for, print_table
from tuneproof.records.finding import Wanted, likeliest_scores
from tuneproof.storage import write_atomically
from tuneproof.streams import harmless, print_json_lines, print_lines
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.metrics import BALANCED_ACCURACY, NO_CLASS, class_counts

OTHER = "(no class)"
MOST_COLUMNS = 20
"""With more classes than this, the confusions are listed, because a matrix would not fit."""
WIDEST_HEADINGS = 60
"""If the names of the classes take more characters than this, the matrix numbers its columns."""
MOST_RIVALS = 6
"""The page holds the replies of this many other runs, to compare with."""


def show_items(results: Path, wanted: Wanted, only_wrong: bool, as_json: bool, page: Path | None) -> None:
    if page and page.exists() and (page.is_dir() or page.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"--html: {page} is there already, and is no HTML file. Name another.")
    runs = scored_runs(results, wanted)
    (chosen,) = likeliest_scores([(listed,) for listed in runs])
    found = runs[chosen]
    items, remark = read_items(found)
    if all(item.prompt is None for item in items):
        raise InputError(f"{found.title} scores {found.run.score:.1%}, but its items cannot be shown. {remark}")
    if remark:
        print(harmless(f"note: {found.title}: {remark}"), file=sys.stderr)
    shown = list(filter(found.is_wrong, items)) if only_wrong else items
    if only_wrong and any(0 < reply["score"] < 1 for item in items for reply in item.replies):
        shown.sort(key=lambda item: item.score)  # With partial credit nearly all are listed, so the worst come first.
    summary, confusion = _summary(found, items), [*_confusion(found, items), *_by_class(found, items)]
    if page:
        rivals = _rivals(found, wanted.seed)
        table = _item_table(f"Items with {_shortfall(found)}" if only_wrong else "Items", found, shown, rivals)
        write_atomically(page, render_items(found.title, f"{summary} {remark}".strip(), confusion, table, list(rivals)))
        print(f"Wrote {page}", file=sys.stderr)
    if as_json:
        print_json_lines({"id": item.id, "prompt": item.prompt, "answer": item.answer} | item.outcome for item in shown)
    elif not page:
        print_lines(item_block(f"score {item.score:.3g}", item, reply_fields(item, "reply")) for item in shown)
        console = console_for(sys.stdout)
        for table in confusion:
            console.print(table.title, style="bold")
            print_table(console, table)
        print_lines([harmless(f"{found.title}. {summary}")])


def _summary(found: ScoredRun, items: list[Item]) -> str:
    run, wrong = found.run, sum(map(found.is_wrong, items))
    seeds = f", as the mean of {len(run.seeds)} seeds" if len(run.seeds) > 1 else ""
    return f"It scores {run.score:.1%} ({run.measure}) on {len(items)} items{seeds}; {wrong} have {_shortfall(found)}."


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

    def outcome(item: Item) -> list[Cell]:
        fields = reply_fields(item, "Reply")
        replies = "\n".join(f"{name}: {text}" if len(fields) > 1 else text for name, text in fields)
        return [Cell(replies), Cell(f"{item.score:.3g}", item.score, kind="wrong" if found.is_wrong(item) else "")]

    rows = []
    for item in items:
        others = [cell for rival in rivals.values() for cell in outcome(rival[item.id])]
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
