"""From completions to the numbers that are published."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from tuneproof.errors import InputError
from tuneproof.proof.scores import ClassScore
from tuneproof.recipe.stage import Job
from tuneproof.tasks.example import Example
from tuneproof.tasks.graders import final_numbers
from tuneproof.tasks.scoring import open_scorer

MAX_CLASSES, MAX_LABEL_LENGTH, ITEMS_PER_CLASS = 100, 60, 3


def grade(job: Job[Any], examples: Sequence[Example], answers: Sequence[Sequence[str]]) -> list[list[float]]:
    """Each example's answers, by the task's grader."""
    name, file = job.recipe.grader.name, job.files.get("grader")
    with open_scorer(name, file, job.time_limit) as score:
        grades = [score([example] * len(texts), texts) for example, texts in zip(examples, answers, strict=True)]
    for example, texts, values in zip(examples, answers, grades, strict=True):
        for text, value in zip(texts, values, strict=True):
            if not 0 <= value <= 1:
                raise InputError(
                    f"{file}:{name}: a grader must return a number from 0 to 1, but it gave {value} for the "
                    f"completion {text[:60]!r} of the example at {example.place}. Mend it."
                )
    return grades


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


def unparsed(job: Job[Any], examples: Sequence[Example], texts: Sequence[str]) -> float | None:
    """The share of completions that are not even a wrong answer: no single number, or none of the classes."""
    if "grader" in job.files:
        return None
    if job.recipe.grader.name == "number":
        return rate(examples, [len(final_numbers(text)) != 1 for text in texts])
    labels = class_labels(examples)
    return rate(examples, [text.strip() not in labels for text in texts]) if labels else None


def pass_at(grades: Sequence[float], k: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold one with full marks."""
    return 1 - math.comb(sum(value < 1 for value in grades), k) / math.comb(len(grades), k)
