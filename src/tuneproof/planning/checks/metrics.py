"""Refuses a metric of classes that a task's answers or its grader cannot honour, for preflight.py."""

import sys
from difflib import get_close_matches
from itertools import chain

from tuneproof.data.cells import LETTERS
from tuneproof.data.example import Example, folded
from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan
from tuneproof.planning.survey import Surveys
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.stage import BaselineStage, EvalStage
from tuneproof.streams import harmless
from tuneproof.tasks.classes import MOST_CLASSES, class_of, one_of_each_class, passed_classes
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.grader_suggestion import PROMPTS_PER_CLASS
from tuneproof.tasks.graders.built_in import LABELS, built_in
from tuneproof.tasks.graders.choices import gold_letters
from tuneproof.tasks.graders.labels import gold_labels
from tuneproof.tasks.metrics import BALANCED_ACCURACY, F1_OF
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.code import UserCode

LISTED = 10
OR_THE_MEAN = "or remove `metric` to score the mean grade."


class _Unfit(Exception):
    """The message says why the metric does not fit, and what to do."""


def check_metric(stage: EvalStage | BaselineStage, plan: Plan, surveys: Surveys) -> None:
    """Check the split that a stage scores. The task's other splits help to tell whether its answers are classes."""
    data, metric = plan.data[stage.inputs["data"]], stage.recipe.metric
    labelled = [each for each in plan.data.values() if not each.recipe.columns.is_unlabelled]
    splits = {each.label.split: surveys[each.folder] for each in labelled if each.label.task == data.label.task}
    survey, split = surveys[data.folder], str(data.label.split)
    where = f"the {split} split of {survey.source}"
    examples = list(surveys.examples(data.folder))
    classes = one_of_each_class(examples)
    known = one_of_each_class(chain.from_iterable(each.golds for each in splits.values()))
    more = f"Hold more items out with `{split}_size`, raise any limit on them, or name a `{split}` file that has some."
    try:
        _require_a_fit_grader(stage)
        _require_one_class_each(stage.recipe.grader, examples, survey.source)
        _require_few(len(known), sum(each.prompts for each in splits.values()))
        if metric.startswith(F1_OF) and (name := metric.removeprefix(F1_OF)) not in classes:
            raise _Unfit(f"has no item of that class in {where}. {more}" if name in known else _no_class(name, known))
        if len(classes) == 1:
            raise _Unfit(f"needs two classes, but {where} has only {_short(min(classes))}. {more}")
        _try_grader(stage, classes, survey.source)
    except _Unfit as why:
        raise InputError(f"tasks.{data.label.task}.metric: {metric!r} {why}") from None
    spellings: dict[str, str] = {}
    for name, example in classes.items():
        if (first := spellings.setdefault(folded(name), name)) != name:
            warning = (
                f"warning: {survey.source}, {example.place}: {_short(name)} and {_short(first)} count as two classes "
                f"in tasks.{data.label.task}.metric. If they are one, spell them alike."
            )
            print(harmless(warning), file=sys.stderr)


def _require_a_fit_grader(stage: EvalStage | BaselineStage) -> None:
    grader = stage.recipe.grader
    code = stage.locate(grader)
    if grader.judge or isinstance(code, UserCode):
        if stage.recipe.metric != BALANCED_ACCURACY and not (isinstance(code, UserCode) and code.main):
            raise _Unfit(
                f"would ask the {'judge' if grader.judge else 'command'} about each wrong reply once for every class. "
                f'Use a built-in `grader` or a function, or set `metric = "{BALANCED_ACCURACY}"`.'
            )
        return
    spec = built_in(code)
    assert spec
    if spec.is_partial or not spec.needs_answers:
        raise _Unfit(
            f"needs a grader that finds a reply right or wrong by its answer, and {code!r} does not. "
            f"Set one, such as 'exact', {OR_THE_MEAN}"
        )


def _require_one_class_each(grader: CodeRecipe, examples: list[Example], source: str) -> None:
    first_answers: dict[str, str] = {}
    for example in examples:
        place = f"{source}, {example.place}"
        if not example.answer:
            raise _Unfit(f"needs each item's class, but {place} has no answer. Fill it in, {OR_THE_MEAN}")
        is_repeat_with_another = first_answers.setdefault(example.id, class_of(example)) != class_of(example)
        # A judge takes the rows that repeat a prompt for its references.
        if _has_several_golds(grader, example) or (grader.judge and is_repeat_with_another):
            raise _Unfit(f"needs one class for each item, but {place} has several golds. Keep one, {OR_THE_MEAN}")
        if example.choices != examples[0].choices:
            raise _Unfit(
                f"takes each letter for a class, but {place} has other options than {examples[0].place}. "
                f"Give all rows the same options in the same order, {OR_THE_MEAN}"
            )


def _has_several_golds(grader: CodeRecipe, example: Example) -> bool:
    if not grader.content and grader.name == LABELS:
        return len(gold_labels(example) or ()) > 1
    if example.choices or (not grader.content and grader.name == "choice"):
        return len(gold_letters(example.answer, example.choices)) > 1
    return len(set(example.references)) > 1


def _require_few(classes: int, prompts: int) -> None:
    if not 1 < classes <= min(MOST_CLASSES, prompts / PROMPTS_PER_CLASS):
        raise _Unfit(
            f"needs 2 to {MOST_CLASSES} classes, with {PROMPTS_PER_CLASS} prompts each on average, but the task's "
            f"{prompts:,} prompts have {classes:,} different answers. "
            f"Name the classes' column with `answer`, {OR_THE_MEAN}"
        )


def _no_class(name: str, classes: dict[str, Example]) -> str:
    """Say which class was meant. With options, the classes are letters, and the user may have written a text."""
    by_spelling = {folded(each): each for each in classes}
    options = zip(LETTERS, next(iter(classes.values())).choices, strict=False)
    by_spelling |= {folded(option): letter for letter, option in options if letter in classes}
    if nearest := get_close_matches(folded(name), by_spelling, n=1):
        return f"names no class. Did you mean {F1_OF + by_spelling[nearest[0]]!r}?"
    others = f" and {len(classes) - LISTED} more" if len(classes) > LISTED else ""
    return f"names no class. Choose from: {', '.join(map(_short, sorted(classes)[:LISTED]))}{others}."


def _try_grader(stage: EvalStage | BaselineStage, classes: dict[str, Example], source: str) -> None:
    """Grade each class's gold reply as a right one, and for F1 as a wrong reply to an item of the next class."""
    if stage.recipe.grader.judge:  # It has its trial.
        return
    code, examples = stage.locate(stage.recipe.grader), list(classes.values())
    spec = built_in(code) if isinstance(code, str) else None
    golds = [Episode.replying(each, spec.gold(each)) if spec and spec.gold else Episode.gold(each) for each in examples]
    with open_scorer(code, stage.time_limit) as score:
        for gold, (value, _), other in zip(golds, score(golds, StepInfo()), [*examples[1:], examples[0]], strict=True):
            name, place = class_of(gold.example), f"{source}, {gold.example.place}"
            if value != 1 and not spec:
                raise _Unfit(
                    f"counts a reply as right only with full marks, but {code} gives the gold of {place} {value}. "
                    "Make it give 1, or give the form that it wants as `target`."
                )
            if value != 1 or stage.recipe.metric == BALANCED_ACCURACY:  # A pattern's answer is no reply.
                continue
            passed = passed_classes(Episode(other, gold.turns), examples, score)
            if 1 < len(passed) < len(examples) or (spec and len(passed) > 1):
                raise _Unfit(
                    f"needs a grader that tells the classes apart, but it passes the gold of {place} as "
                    f"{_short(passed[0])} and as {_short(passed[1])}. Spell them alike, if need be with `prepare`."
                )
            if passed != [name]:
                raise _Unfit(
                    f"finds a wrong reply's class by grading it with each class as `answer`, but {code} does not pass "
                    f"the gold of {place} as {_short(name)} alone. Make it compare the reply with `answer`, and not "
                    f'with a column of the row, or set `metric = "{BALANCED_ACCURACY}"`.'
                )


def _short(name: str) -> str:
    return repr(name[:60])
