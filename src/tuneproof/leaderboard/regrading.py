"""Scores an earlier run's stored replies on today's test set, with today's golds, grader and metric, for pairing.py.

Only the items of the run's own test set have replies, so none that it was trained on can come in.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tuneproof.data.example import Example, Message, ToolCall
from tuneproof.errors import InputError
from tuneproof.leaderboard.items import Item, NothingToCompare, ScoredRun, examples_by_item, read_items
from tuneproof.leaderboard.run_scores import ClassRows, RunScores
from tuneproof.records.concealing import published_ids
from tuneproof.records.files import local_recipes
from tuneproof.records.scored_stages import IMPORT_IT
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.tasks.classes import class_of, one_of_each_class, passed_classes
from tuneproof.tasks.contract import Episode, Scorer, StepInfo
from tuneproof.tasks.graders.built_in import pools_references
from tuneproof.tasks.metrics import BALANCED_ACCURACY, F1_OF, MEAN, NO_CLASS
from tuneproof.tasks.user.function import with_ids

OpenGrader = Callable[[ScoredRun, CodeRecipe], AbstractContextManager[Scorer]]
"""Opens a current run's grader. The user's own is found through the pipeline file."""
Items = dict[str, Item]
Reply = dict[str, Any]
"""A line of completions.jsonl."""
Rows = list[tuple[Example, Reply]]
"""Each of today's rows of one item, with the earlier run's reply."""
TRIED_ITEMS = 20
"""The grader must give this many of today's stored replies the grades that they have."""


class Graded(NamedTuple):
    """A run on those of its items that today's test set has, by today's ids."""

    run: RunScores
    items: Items
    remark: str
    """Why its replies are missing, if they are."""
    seen: set[str]
    """The items that it was not asked, because it had trained on them elsewhere."""
    again: set[str]
    """The items that were graded again."""
    ungraded: set[str]
    """The items that are left out, because they would have to be graded again, and cannot be."""


def graded_like(found: ScoredRun, today: ScoredRun, open_grader: OpenGrader) -> Graded:
    """Return a run as if it had been scored like `today`. If it was, the records suffice."""
    items, remark = read_items(found)
    ours, theirs = (run.record.recipes["eval"] for run in (found, today))
    if found.run.setup == today.run.setup and (not found.is_superseded or _grading(ours) == _grading(theirs)):
        seen = set(found.run.seen.items if found.run.seen else ())
        return Graded(found.run, {item.id: item for item in items}, remark, seen, again=set(), ungraded=set())
    if remark:
        raise NothingToCompare(f"{found.title} had another test set or grader, so its replies are needed. {remark}")
    return _regraded(found, items, today, open_grader)


def _regraded(earlier: ScoredRun, items: list[Item], today: ScoredRun, open_grader: OpenGrader) -> Graded:
    """A grade is kept while all that its grader could read is the same."""
    then, now = (local_recipes(run.record, run.listed.store).get("eval", {}) for run in (earlier, today))
    if not (examples := _examples(today) if now else {}):
        raise InputError(
            f"{today.title}: its test set is not on this machine, and records alone do not tell which items two "
            "test sets share. Run the pipeline here."
        )
    new_ids = _new_ids(earlier, examples)
    rows = {new_ids[item.id]: _rows(item, examples[new_ids[item.id]]) for item in items if item.id in new_ids}
    metric, is_same_grader = now.get("metric", MEAN), _grading(then) == _grading(now)
    changed = _changed(earlier, items, {key: examples[new_ids[key]] for key in new_ids}, now)
    stale = {new_ids[key] for key in changed} if is_same_grader else set(rows)

    can_grade = True
    if stale or (rows and _asks_classes(metric)):
        with _proven_grader(today, now, examples, open_grader) as score:
            can_grade = score is not None
            if score:
                _grade([row for key in sorted(stale) for row in rows[key]], score, today)
            if score and _asks_classes(metric):
                _classify([row for own in rows.values() for row in own], examples, score, today)
    lacks_classes = _asks_classes(metric) and not _asks_classes(then.get("metric", MEAN))
    again, ungraded = (stale, set()) if can_grade else (set(), stale)
    if not can_grade and (lacks_classes or ungraded == rows.keys()):
        raise NothingToCompare(
            f"{earlier.title} must be graded again, and today's grader cannot grade stored replies: a judge, an "
            f"environment and a function of token ids or of chance cannot. To compare it, {IMPORT_IT}."
        )
    if not rows:
        raise NothingToCompare(
            f"{earlier.title} and {today.title} have no test item in common. Another system message or template "
            f"makes every item a new one. To compare the earlier run, {IMPORT_IT}."
        )
    run, graded = _scored(earlier, {key: rows[key] for key in rows.keys() - ungraded}, metric, today)
    seen = {new_ids[key] for key in (earlier.run.seen.items if earlier.run.seen else ()) if key in new_ids}
    return Graded(run, graded, "", seen, again, ungraded)


def _grading(recipe: dict[str, Any]) -> list[Any]:
    prompting = recipe.get("prompting", {})
    return [recipe["grader"], prompting.get("world") or None, prompting.get("target")]


def _is_interactive(recipe: dict[str, Any]) -> bool:
    """Tell whether tools, an environment or a target answered the model. Another row might have had other answers."""
    return any(_grading(recipe)[1:])


def _asks_classes(metric: str) -> bool:
    """An F1 metric asks which class a wrong reply gives."""
    return metric not in (MEAN, BALANCED_ACCURACY)


def _golds(reply: Reply) -> tuple[str, ...]:
    return (reply["answer"], *reply.get("alternatives", ()))


def _examples(found: ScoredRun) -> dict[str, list[Example]]:
    """Return a run's examples as its evaluation took them."""
    grader = found.record.recipes["eval"]["grader"]
    return examples_by_item(found, pools_references(grader["name"]) and not grader["content"])


def _new_ids(earlier: ScoredRun, examples: dict[str, list[Example]]) -> dict[str, str]:
    """Return today's id for each of the run's that is still there. Only in the stages does an item keep its id."""
    store = earlier.listed.store
    stage = store.find(earlier.record.fingerprint("eval"))
    assert stage
    old_ids = published_ids(earlier.record, store, Scores.read(stage / SCORES).items)
    return {old_ids[own[0].id]: key for key, own in examples.items() if own[0].id in old_ids}


def _changed(
    earlier: ScoredRun, items: list[Item], examples: dict[str, list[Example]], recipe: dict[str, Any]
) -> Iterator[str]:
    """Yield the items whose golds differ from those of today's `examples`, which go by the run's own ids.

    The user's code may take its gold from any column. So there the rows must be the same, and be known to be.
    """
    reads_rows = recipe["grader"].get("content") or _is_interactive(recipe)
    before = _examples(earlier) if reads_rows else {}
    for item in (item for item in items if item.id in examples):
        now = examples[item.id]
        is_corrected = sorted(map(_golds, item.replies)) != sorted(example.references for example in now)
        if is_corrected or (reads_rows and [old.row for old in before.get(item.id, [])] != [new.row for new in now]):
            yield item.id


def _rows(item: Item, examples: list[Example]) -> Rows:
    """Give each row the reply that a row with its gold had, or else the first: they all answer one prompt."""
    rows, unused = [], list(item.replies)
    for example in examples:
        reply = next((reply for reply in unused if _golds(reply) == example.references), None)
        if reply:
            unused.remove(reply)
        kept = {name: value for name, value in (reply or item.replies[0]).items() if name != "alternatives"}
        alternatives = {"alternatives": list(example.alternatives)} if example.alternatives else {}
        rows.append((example, kept | {"answer": example.answer} | alternatives))
    return rows


@contextmanager
def _proven_grader(
    today: ScoredRun, recipe: dict[str, Any], examples: dict[str, list[Example]], open_grader: OpenGrader
) -> Iterator[Scorer | None]:
    """Yield today's grader, if it grades today's stored replies as their evaluation did.

    A function that reads token ids does not, because those are not stored.
    """
    grader = CodeRecipe(**recipe["grader"])
    items = sorted((item for item in read_items(today)[0] if item.replies), key=lambda item: item.score)
    if grader.judge or _is_interactive(recipe) or not items:
        yield None
        return
    tried = [_rows(item, examples[item.id])[0] for item in items[:: -max(1, len(items) // TRIED_ITEMS)]]
    with open_grader(today, grader) as score:
        grades = score([_episode(*row) for row in tried], StepInfo())
        yield score if [grade.value for grade in grades] == [reply["score"] for _, reply in tried] else None


def _episode(example: Example, reply: Reply) -> Episode:
    turns = []
    for turn in reply.get("turns") or [{"role": "assistant", "content": reply["completion"]}]:
        calls = tuple(ToolCall(**call["function"]) for call in turn.get("tool_calls", ()))
        turns.append(Message(role=turn["role"], content=turn["content"], tool_calls=calls))
    return with_ids(Episode(example, turns))


def _grade(rows: Rows, score: Scorer, today: ScoredRun) -> None:
    """Give each reply its grade against its row."""
    for (example, reply), grade in zip(rows, score([_episode(*row) for row in rows], StepInfo()), strict=True):
        if grade.value is None or not 0 <= grade.value <= 1:
            raise InputError(
                f"{today.title}: a grader must return a number from 0 to 1, but it gave {grade.value} for an earlier "
                f"reply to the example at {example.place}. Mend it."
            )
        reply["score"] = grade.value


def _classify(rows: Rows, examples: dict[str, list[Example]], score: Scorer, today: ScoredRun) -> None:
    """Give each reply the one of today's classes that it names, as an evaluation does."""
    classes = list(one_of_each_class(example for own in examples.values() for example in own).values())
    passed: dict[str, list[str]] = {}  # Most wrong replies are one of a few texts.
    for example, reply in rows:
        if today.is_right(reply):
            reply["class"] = class_of(example)
            continue
        episode = _episode(example, reply)
        if (text := repr(episode.turns)) not in passed:
            passed[text] = passed_classes(episode, classes, score)
        reply["class"] = passed[text][0] if len(passed[text]) == 1 and passed[text] != [class_of(example)] else None


def _scored(earlier: ScoredRun, rows: dict[str, Rows], metric: str, today: ScoredRun) -> tuple[RunScores, Items]:
    """Return the run with the grades and the classes that its replies have now."""
    items = {}
    for key, own in sorted(rows.items()):
        example, replies = own[0][0], [reply for _, reply in own]
        items[key] = Item(key, fmean(reply["score"] for reply in replies), example.prompt, example.answer, replies)
    (seed,) = earlier.run.scores
    run = replace(
        earlier.run,
        setup=today.run.setup,
        item_ids=" ".join(items),
        grades={seed: np.array([item.score for item in items.values()])},
        class_rows={} if metric == MEAN else {seed: _class_rows([rows[key] for key in items], metric, today)},
    )
    return run.on_items(items), items


def _class_rows(by_item: list[Rows], metric: str, today: ScoredRun) -> ClassRows:
    numbers: dict[str | None, int] = {}
    if metric.startswith(F1_OF):
        numbers[metric.removeprefix(F1_OF)], metric = 0, f"{F1_OF}0"
    rows = [(place, example, reply) for place, own in enumerate(by_item) for example, reply in own]
    gold = [numbers.setdefault(class_of(example), len(numbers)) for _, example, _ in rows]
    names = [class_of(example) if today.is_right(reply) else reply.get("class") for _, example, reply in rows]
    given = [numbers.get(name, NO_CLASS) for name in names]
    return ClassRows(metric, np.array(gold), np.array(given), np.array([place for place, _, _ in rows]))
