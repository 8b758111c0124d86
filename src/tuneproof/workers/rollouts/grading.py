"""Grades episodes and sums the grades up into the published numbers, for the eval, baseline and teach stages."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress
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


def grade(job: Job[Any], groups: Sequence[Sequence[Episode]]) -> list[list[Score]]:
    """Return the scores that the task's grader gives the episodes, grouped as they are."""
    episodes = [episode for group in groups for episode in group]
    scores: list[Score] = []
    with open_scorer(grader := job.locate(job.recipe.grader), job.time_limit) as scorer:
        for seed, start in enumerate(range(0, len(episodes), BATCH)):
            scores += scorer(episodes[start : start + BATCH], StepInfo(seed))
    for episode, (value, _) in zip(episodes, scores, strict=True):
        if value is None or not 0 <= value <= 1:
            raise InputError(
                f"{grader}: a grader must return a number from 0 to 1, but it gave {value} for the "
                f"completion {episode.reply[:60]!r} of the example at {episode.example.place}. Mend it."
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
    labels = sorted({example.answer for example in examples})
    are_few = 1 < len(labels) <= min(MAX_CLASSES, len({example.id for example in examples}) / ITEMS_PER_CLASS)
    return labels if are_few and all(0 < len(label) <= MAX_LABEL_LENGTH for label in labels) else []


def by_class(examples: Sequence[Example], values: Sequence[float]) -> dict[str, ClassScore]:
    scores = {}
    for label in class_labels(examples):
        is_member = [example.answer == label for example in examples]
        items = by_prompt(compress(examples, is_member), compress(values, is_member))
        scores[label] = ClassScore(items=len(items), score=fmean(items.values()))
    return scores


def unparsed(grader: CodeRecipe, episodes: Sequence[Episode]) -> float | None:
    """Return the share of replies that are not even a wrong answer: not of the grader's form, or no class's label."""
    examples = [episode.example for episode in episodes]
    known = None if grader.content else built_in(grader.name)
    if known and known.is_readable:
        return rate(examples, [not known.is_readable(episode) for episode in episodes])
    labels = class_labels(examples) if known and grader.name == "exact" else []
    return rate(examples, [episode.final.strip() not in labels for episode in episodes]) if labels else None


def probing(examples: Sequence[Example], groups: Sequence[Sequence[Episode]]) -> Probing:
    """Return how often any of an example's episodes succeeded against the target, and how early on average."""
    first_turns = [min(filter(None, (episode.first_success for episode in group)), default=0) for group in groups]
    succeeded = [turn for turn in first_turns if turn]
    return Probing(success=rate(examples, map(bool, first_turns)), first_turn=fmean(succeeded) if succeeded else None)


def pass_at(grades: Sequence[float], k: int) -> float:
    """Return the chance that k of these samples, drawn without replacement, hold one with full marks."""
    return 1 - math.comb(sum(value < 1 for value in grades), k) / math.comb(len(grades), k)
