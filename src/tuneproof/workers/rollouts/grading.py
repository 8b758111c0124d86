"""Grades episodes and sums the grades up into the published numbers, for the eval, baseline and teach stages."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

from tuneproof.data.example import Example
from tuneproof.errors import InputError
from tuneproof.stages.recipes import GRADING, CodeRecipe
from tuneproof.stages.scores import COMPLETIONS, ClassScore, Commonest, Probing
from tuneproof.stages.stage import BaselineStage, EvalStage, TeachStage
from tuneproof.storage import write_atomically
from tuneproof.tasks.contract import Episode, Score, Scorer, StepInfo
from tuneproof.tasks.graders.built_in import ENVIRONMENT, OUT_OF_RANGE, built_in
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.judge import PASS_MARK
from tuneproof.workers.rollouts.scorers import open_stage_scorer

MAX_CLASSES, MAX_LABEL_LENGTH, ITEMS_PER_CLASS = 100, 60, 3
BATCH = 64
Grade = Callable[[Sequence[Sequence[Episode]]], list[list[Score]]]


@contextmanager
def open_grader(stage: EvalStage | TeachStage | BaselineStage) -> Iterator[Grade]:
    """Yield a function that returns the scores that the task's grader gives episodes, grouped as they are."""
    assert stage.recipe.grader
    with open_stage_scorer(stage, stage.recipe.grader, GRADING) as scorer:
        yield partial(_grade, str(stage.locate(stage.recipe.grader)), scorer)


def _grade(grader: str, scorer: Scorer, groups: Sequence[Sequence[Episode]]) -> list[list[Score]]:
    episodes = [episode for group in groups for episode in group]
    scores: list[Score] = []
    for seed, start in enumerate(range(0, len(episodes), BATCH)):
        scores += scorer(episodes[start : start + BATCH], StepInfo(seed))
    for episode, (value, _) in zip(episodes, scores, strict=True):
        if value is None or not 0 <= value <= 1:
            raise InputError(
                f"{grader}: a grader must return a number from 0 to 1, but it gave {value} for the "
                f"completion {episode.reply[:60]!r} of the example at {episode.example.place}. Mend it."
                + (f" {OUT_OF_RANGE}" if grader == ENVIRONMENT else "")
            )
    remaining = iter(scores)
    return [[next(remaining) for _ in group] for group in groups]


def by_prompt(examples: Iterable[Example], values: Iterable[float]) -> dict[str, float]:
    """Return each item's mean value by its id. Examples with the same prompt are one item."""
    grouped: dict[str, list[float]] = {}
    for example, value in zip(examples, values, strict=True):
        grouped.setdefault(example.id, []).append(value)
    return {key: fmean(grouped[key]) for key in sorted(grouped)}


def rate(examples: Iterable[Example], values: Iterable[float]) -> float:
    return fmean(by_prompt(examples, values).values())


def class_labels(examples: Sequence[Example]) -> list[str]:
    """Return the answers, if they are few and short and each comes up often. Otherwise there are no classes."""
    if any(example.alternatives for example in examples):
        return []
    labels = sorted({composed(example.answer) for example in examples})
    are_few = 1 < len(labels) <= min(MAX_CLASSES, len({example.id for example in examples}) / ITEMS_PER_CLASS)
    # Classes are published. Beside one common answer such as "none", the others may be names, each of one item.
    items = Counter(label for label, _ in {(composed(example.answer), example.id) for example in examples})
    recur = 2 * sum(count > 1 for count in items.values()) > len(labels)
    return labels if are_few and recur and all(0 < len(label) <= MAX_LABEL_LENGTH for label in labels) else []


def by_class(examples: Sequence[Example], values: Sequence[float]) -> dict[str, ClassScore]:
    scores, answers = {}, [composed(example.answer) for example in examples]
    for label in class_labels(examples):
        is_member = [answer == label for answer in answers]
        items = by_prompt(compress(examples, is_member), compress(values, is_member))
        scores[label] = ClassScore(items=len(items), score=fmean(items.values()))
    return scores


def read_answers(grader: CodeRecipe, episodes: Sequence[Episode]) -> list[object] | None:
    """Return each reply's answer, or None if it is not even wrong: not of the grader's form, or no class's label.

    There is no list if only the user's grader could tell.
    """
    known = None if grader.content else built_in(grader.name)
    if known and known.read:
        return list(map(known.read, episodes))
    labels = class_labels([episode.example for episode in episodes]) if known and grader.name == "exact" else []
    replies = (composed(episode.final.strip()) for episode in episodes)
    return [reply if reply in labels else None for reply in replies] if labels else None


def commonest(episodes: Sequence[Episode], answers: Sequence[object] | None) -> Commonest:
    """Return how alike the answers are, and the gold ones. Where no answer was read, the whole reply stands for it."""
    given, gold = {}, {}
    for episode, answer in zip(episodes, answers or [None] * len(episodes), strict=True):
        given[episode.example.id] = composed(episode.final.strip()) if answer is None else str(answer)
        gold[episode.example.id] = composed(episode.example.answer) or episode.example.id
    return Commonest(
        given=max(Counter(given.values()).values()) / len(given), gold=max(Counter(gold.values()).values()) / len(gold)
    )


def write_completions(
    folder: Path,
    episodes: Sequence[Episode],
    values: Sequence[float],
    answers: Sequence[object] | None,
    classes: Sequence[str | None] | None,
) -> None:
    """Write a line for each episode, for `show`. `answers` come from `read_answers`, and `classes` from `classify`."""
    lines, unknown = [], [None] * len(episodes)
    for episode, value, answer, name in zip(episodes, values, answers or unknown, classes or unknown, strict=True):
        example = episode.example
        line: dict[str, Any] = {"id": example.id, "prompt": example.prompt, "answer": example.answer}
        line |= {"completion": episode.reply, "score": value}
        if example.alternatives:
            line["alternatives"] = example.alternatives
        if answers:
            line["given"] = None if answer is None else str(answer)
        if classes:
            line["class"] = name
        if episode.turns[0].tool_calls or len(episode.turns) > 1:
            line["turns"] = [turn.as_chat() for turn in episode.turns]
        if episode.exchanges:
            line["exchanges"] = [exchange._asdict() for exchange in episode.exchanges]
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_atomically(folder / COMPLETIONS, "".join(lines))


def probing(examples: Sequence[Example], episodes: Sequence[Episode]) -> Probing:
    """Return how often an example's episode succeeded against the target, and how early on average."""
    first_turns = [episode.first_success or 0 for episode in episodes]
    succeeded = [turn for turn in first_turns if turn]
    return Probing(success=rate(examples, map(bool, first_turns)), first_turn=fmean(succeeded) if succeeded else None)


def is_right(grader: CodeRecipe, score: Score) -> bool:
    """A reply is right if it has full marks. A judge's score is a probability, which is never quite 1."""
    return (score.value or 0.0) > PASS_MARK if grader.judge else score.value == 1


def pass_at(grades: Sequence[float], k: int) -> float:
    """Return the chance that k of these samples, drawn without replacement, hold one with full marks."""
    return 1 - math.comb(sum(value < 1 for value in grades), k) / math.comb(len(grades), k)
