"""From completions to the numbers that are published."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from tuneproof.data.example import Example
from tuneproof.errors import InputError
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.scores import ClassScore, Probing
from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.tasks.graders.built_in import built_in
from tuneproof.tasks.scoring import open_scorer

MAX_CLASSES, MAX_LABEL_LENGTH, ITEMS_PER_CLASS = 100, 60, 3
BATCH = 64


def grade(job: Job[Any], episodes: Sequence[Sequence[Episode]]) -> list[list[Score]]:
    """Each example's episodes, by the task's grader."""
    flat = [episode for own in episodes for episode in own]
    with open_scorer(grader := job.locate(job.recipe.grader), job.time_limit) as score:
        batches = (flat[start : start + BATCH] for start in range(0, len(flat), BATCH))
        scores = [one for seed, batch in enumerate(batches) for one in score(batch, StepInfo(seed))]
    for episode, (value, _) in zip(flat, scores, strict=True):
        if value is None or not 0 <= value <= 1:
            raise InputError(
                f"{grader}: a grader must return a number from 0 to 1, but it gave {value} for the "
                f"completion {episode.reply[:60]!r} of the example at {episode.example.place}. Mend it."
            )
    remaining = iter(scores)
    return [[next(remaining) for _ in own] for own in episodes]


def by_prompt(examples: Iterable[Example], values: Iterable[float]) -> dict[str, float]:
    found: dict[str, list[float]] = {}
    for example, value in zip(examples, values, strict=True):
        found.setdefault(example.id, []).append(value)
    return {key: fmean(found[key]) for key in sorted(found)}


def rate(examples: Iterable[Example], values: Iterable[float]) -> float:
    return fmean(by_prompt(examples, values).values())


def class_labels(examples: Sequence[Example]) -> list[str]:
    """The answers, if they are few and short and each comes up often; otherwise none."""
    labels, items = sorted({example.answer for example in examples}), len({example.id for example in examples})
    are_few = 1 < len(labels) <= min(MAX_CLASSES, items / ITEMS_PER_CLASS)
    return labels if are_few and all(0 < len(label) <= MAX_LABEL_LENGTH for label in labels) else []


def by_class(examples: Sequence[Example], values: Sequence[float]) -> dict[str, ClassScore]:
    scores = {}
    for label in class_labels(examples):
        own = [index for index, example in enumerate(examples) if example.answer == label]
        items = by_prompt((examples[index] for index in own), (values[index] for index in own))
        scores[label] = ClassScore(items=len(items), score=fmean(items.values()))
    return scores


def unparsed(grader: CodeRecipe, episodes: Sequence[Episode]) -> float | None:
    """The share of replies that are not even a wrong answer: not of the grader's form, or none of the classes."""
    examples, known = [episode.example for episode in episodes], None if grader.content else built_in(grader.name)
    if known and known.is_readable:
        return rate(examples, [not known.is_readable(episode) for episode in episodes])
    labels = class_labels(examples) if known and grader.name == "exact" else []
    return rate(examples, [episode.final.strip() not in labels for episode in episodes]) if labels else None


def probing(examples: Sequence[Example], episodes: Sequence[Sequence[Episode]]) -> Probing:
    firsts = [min(filter(None, (one.first_success for one in own)), default=0) for own in episodes]
    succeeded = [first for first in firsts if first]
    return Probing(success=rate(examples, map(bool, firsts)), first_turn=fmean(succeeded) if succeeded else None)


def pass_at(grades: Sequence[float], k: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold one with full marks."""
    return 1 - math.comb(sum(value < 1 for value in grades), k) / math.comb(len(grades), k)
