"""Picks the metric that suits a data set's classes, and says why, for `tuneproof init`."""

from collections import Counter
from collections.abc import Sequence

from tuneproof.data.example import Example
from tuneproof.tasks.classes import MOST_CLASSES, class_of
from tuneproof.tasks.grader_suggestion import has_classes
from tuneproof.tasks.metrics import MACRO_F1, MEAN

UNEVEN = 2
"""Classes are uneven if the largest is this many times the size of the smallest."""
FEWEST_ITEMS = 5
"""A smaller class may be a stray label, and makes no data uneven. A test needs this many a class on average."""
MOST_NUMBERS = 10
"""More different numbers than this are results, and no classes."""
RISK_OF_ONE_CLASS = 0.01
"""Planning refuses a held-out split that has drawn only one class. The chance of that must be below this."""


def suggest_metric(
    grader: str, training: Sequence[Example], tested: Sequence[Example], test_size: int, validation_size: int
) -> tuple[str, str] | None:
    """Return the metric and the reason, if the classes are uneven. Without `tested`, the test is held out too."""
    if not _are_classes(grader, [*training, *tested]):
        return None
    scored = _sizes(tested or training)
    counted = [size for size in scored if size >= FEWEST_ITEMS]
    if not counted or max(counted) < UNEVEN * min(counted):
        return None
    largest, smallest = (_percent(size / sum(scored)) for size in (max(counted), min(counted)))
    uneven = f"The classes are uneven, from {largest} of the {'test items' if tested else 'prompts'} down to {smallest}"
    sizes, items = _sizes(training), sum(scored) if tested else test_size
    fewest_drawn = validation_size if tested else min(validation_size, test_size)
    if items < FEWEST_ITEMS * len(scored) or (max(sizes) / sum(sizes)) ** fewest_drawn > RISK_OF_ONE_CLASS:
        return MEAN, f'{uneven}, but too few are held out to score each. Hold more out, and then set "{MACRO_F1}".'
    return MACRO_F1, f'{uneven}, and macro-F1 counts each alike. For accuracy, set "{MEAN}".'


def _are_classes(grader: str, examples: Sequence[Example]) -> bool:
    """A letter is a class only if it stands for the same option in every row."""
    options, count = {example.choices for example in examples}, len(set(map(class_of, examples)))
    most = {"exact": MOST_CLASSES, "json": MOST_CLASSES, "number": MOST_NUMBERS}
    if len(options) == 1 and all(options):
        most["choice"] = MOST_CLASSES
    return has_classes(examples) and count <= most.get(grader, 0)


def _percent(share: float) -> str:
    return f"{share:.0%}" if 0.1 <= share <= 0.9 else f"{share:.1%}"


def _sizes(examples: Sequence[Example]) -> list[int]:
    """Return the number of different prompts in each class."""
    return list(Counter(name for name, _ in {(class_of(example), example.id) for example in examples}).values())
