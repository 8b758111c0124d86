"""Scores graded replies by the task's metric of classes, for the eval and baseline stages."""

from collections.abc import Sequence

from tuneproof.stages.recipes import GRADING, BaselineRecipe, EvalRecipe
from tuneproof.stages.scores import Classified, Outcome
from tuneproof.stages.stage import BaselineStage, EvalStage
from tuneproof.storage import digest
from tuneproof.tasks.classes import class_of, one_of_each_class, passed_classes
from tuneproof.tasks.contract import Episode, Score
from tuneproof.tasks.metrics import BALANCED_ACCURACY, F1_OF, MEAN, NO_CLASS, metric_value
from tuneproof.workers.rollouts.grading import is_right
from tuneproof.workers.rollouts.scorers import open_stage_scorer


def classify(
    stage: EvalStage | BaselineStage, episodes: Sequence[Episode], grades: Sequence[Score]
) -> tuple[Classified | None, list[str | None] | None]:
    """Return the metric with what it is computed from, and the class that each reply gives.

    The mean has neither. Balanced accuracy has no list, because it does not ask which class a wrong reply gives.
    """
    recipe = stage.recipe
    if recipe.metric == MEAN:
        return None, None
    given = [
        class_of(episode.example) if is_right(recipe.grader, grade) else None
        for episode, grade in zip(episodes, grades, strict=True)
    ]
    if recipe.metric == BALANCED_ACCURACY:
        return _classified(recipe, episodes, given), None

    classes = list(one_of_each_class(episode.example for episode in episodes).values())
    passed: dict[str, list[str]] = {}  # Most wrong replies are one of a few texts.
    with open_stage_scorer(stage, recipe.grader, GRADING) as score:
        for row, episode in enumerate(episodes):
            if given[row] is not None:
                continue
            if (reply := repr(episode.turns)) not in passed:
                passed[reply] = passed_classes(episode, classes, score)
            if len(passed[reply]) == 1 and passed[reply] != [class_of(episode.example)]:
                given[row] = passed[reply][0]
    return _classified(recipe, episodes, given), given


def _classified(
    recipe: EvalRecipe | BaselineRecipe, episodes: Sequence[Episode], given: Sequence[str | None]
) -> Classified:
    ids, gold = [episode.example.id for episode in episodes], [class_of(episode.example) for episode in episodes]
    # The numbers are published, so their order must tell nothing of the names to anyone who lacks the split.
    key = digest(sorted(set(ids)))
    names = sorted(set(gold), key=lambda name: digest([key, name]))
    numbers: dict[str | None, int] = {None: NO_CLASS, **{name: number for number, name in enumerate(names)}}
    rows: dict[str, list[tuple[int, int]]] = {}
    for item, gold_name, given_name in zip(ids, gold, given, strict=True):
        rows.setdefault(item, []).append((numbers[gold_name], numbers[given_name]))
    by_item = {item: tuple(zip(*sorted(rows[item]), strict=True)) for item in sorted(rows)}
    places = {outcome: place for place, outcome in enumerate(sorted(set(by_item.values())))}

    label = recipe.metric.removeprefix(F1_OF) if recipe.metric.startswith(F1_OF) else None
    unscored = Classified(
        metric=recipe.metric if label is None else f"{F1_OF}{numbers[label]}",
        label=label if recipe.per_class else None,
        score=0,
        outcomes=[Outcome(gold=golds, given=replies) for golds, replies in places],
        items={item: places[outcome] for item, outcome in by_item.items()},
    )
    return unscored.replace(score=metric_value(unscored.metric, *unscored.rows()))
