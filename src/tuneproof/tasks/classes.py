"""Tells which class a reply gives, for the F1 metrics. Evaluations call this, and planning tries it on the golds.

A reply gives the class with which as its `answer` the grader would pass it. So no grader needs a reader of its own, and
a user's function serves as well as a built-in one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tuneproof.data.example import Example
from tuneproof.tasks.contract import Episode, Scorer, StepInfo
from tuneproof.tasks.graders.grader import composed

MOST_CLASSES = 200
"""A wrong reply is graded once for each class, and planning grades each pair of classes."""


def class_of(example: Example) -> str:
    return composed(example.answer)


def one_of_each_class(examples: Iterable[Example]) -> dict[str, Example]:
    firsts: dict[str, Example] = {}
    for example in examples:
        firsts.setdefault(class_of(example), example)
    return firsts


def passed_classes(episode: Episode, classes: Sequence[Example], score: Scorer) -> list[str]:
    """Return the classes for which the reply gets full marks. `classes` holds an example of each."""
    supposed = [replace(episode, example=episode.example.replace(answer=other.answer)) for other in classes]
    return [
        class_of(other) for other, grade in zip(classes, score(supposed, StepInfo()), strict=True) if grade.value == 1
    ]
