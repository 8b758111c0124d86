"""Refuses a task whose score would mean nothing, for preflight.py: its prompts show the golds, or its test has none."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tuneproof.data.cells import as_text, template_fields
from tuneproof.data.columns import Columns
from tuneproof.data.example import Example
from tuneproof.data.shapes.rows.answers import gold_in
from tuneproof.data.shapes.rows.choices import Options
from tuneproof.data.shapes.rows.packed import unpacked
from tuneproof.data.survey import Survey
from tuneproof.errors import InputError
from tuneproof.planning.checks.graders import COMMAND_EXAMPLES
from tuneproof.planning.plan import Plan
from tuneproof.planning.survey import Surveys
from tuneproof.stages.stage import BaselineStage, EvalStage
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.graders.built_in import LIKELIHOOD, built_in
from tuneproof.tasks.prompting import field_text
from tuneproof.tasks.scoring import open_scorer

PLACEHOLDERS = {"-1", "-1.0", "-100", "?"}
"""Public test sets have these in place of the labels that they hold back."""
FEWEST_ITEMS, FEWEST_OF_ONE_LETTER = 5, 20
MOST_CLASSES, ROWS_PER_CLASS = 200, 3
OWN_TASK = "If the test is meant to differ so, make it a task of its own, and name that in `also_test`."


def check_answers(stage: EvalStage | BaselineStage, plan: Plan, surveys: Surveys) -> None:
    """Check the split that a stage scores, beside the training data of its task."""
    data = plan.data[stage.inputs["data"]]
    grader, survey = stage.recipe.grader.name, surveys[data.folder]
    splits = [split for split in plan.data.values() if split.label.task == data.label.task]
    training = [surveys[split.folder] for split in splits if split.label.split == "train"]
    if _is_answer_a_reply(stage, survey):
        _require_unseen_answers(data.label.task, data.recipe.columns, [survey, *training], grader)
        if not data.recipe.held_out:
            _require_real_labels(survey, training, grader)


def _is_answer_a_reply(stage: EvalStage | BaselineStage, survey: Survey) -> bool:
    """Tell whether the answer is a right reply. To a user's code it may be anything, such as a word to avoid."""
    grader = stage.recipe.grader
    if isinstance(stage, EvalStage) and stage.recipe.prompting.target:
        return False
    if grader.judge:
        return bool(grader.judge.references)
    if not grader.content:
        known = built_in(grader.name)
        return bool(known and known.needs_answers) and grader.name != "regex"
    copies = [
        Episode.replying(example, example.answer) for example in survey.sample[:COMMAND_EXAMPLES] if example.answer
    ]
    with open_scorer(stage.locate(grader), stage.time_limit) as score:
        return bool(copies) and all(value == 1 for value, _ in score(copies, StepInfo()))


def _require_unseen_answers(task: str, columns: Columns, surveys: Sequence[Survey], grader: str) -> None:
    """Refuse a task whose prompt has a column that is the answer. An answer within a longer text is healthy."""
    examples = [example for survey in surveys for example in survey.sample if example.answer]
    if not examples or _is_copying(columns, examples):
        return
    require_unseen_in(f"tasks.{task}.template", columns.template, examples)
    if all(example.prompt == example.answer for example in examples):
        raise InputError(
            f"tasks.{task}: in {surveys[0].source}, each prompt is its own answer, which the model must not see. "
            "Name different columns with `prompt` and `answer`."
        )
    letters = {example.answer for survey in surveys for example in survey.golds}
    has_options = grader != LIKELIHOOD and all(example.choices for example in examples)
    if has_options and len(letters) == 1 and len(examples) >= FEWEST_OF_ONE_LETTER:
        raise InputError(
            f"tasks.{task}: in {surveys[0].source}, the right option is always {min(letters)}, so its place gives the "
            "answer away. Shuffle each row's options with `random.sample` in a `prepare` function."
        )


def _is_copying(columns: Columns, examples: Sequence[Example]) -> bool:
    """Tell whether the task is to repeat a text: it is the only input, is no class, and has two columns of its own."""
    if len(set(template_fields(columns.template or ""))) > 1:
        return False
    are_classes = len({example.answer for example in examples}) <= len(examples) / ROWS_PER_CLASS
    return not are_classes and all(list(map(as_text, each.row.values())).count(each.answer) > 1 for each in examples)


def require_unseen_in(key: str, template: str | None, examples: Sequence[Example]) -> None:
    """Refuse a template with a field that tells the answer wherever it is filled."""
    for field in template_fields(template or ""):
        if _is_the_answer(field, examples) or _recodes_the_answer(field, examples):
            raise InputError(f"{key}: {{{field}}} is each item's answer, which the model must not see. Remove it.")


def _is_the_answer(field: str, examples: Sequence[Example]) -> bool:
    """Tell whether the field, or one and the same part of it, names each example's answer."""
    filled = [(example, text) for example in examples if (text := field_text(example, field))]
    if len(filled) < min(FEWEST_ITEMS, len(examples)):
        return False
    common: set[str] | None = None
    for example, text in filled:
        paths = {path for path, part in _parts(unpacked(text)) if _names_the_answer(part, example)}
        common = paths if common is None else common & paths
        if not common:
            break
    return bool(common)


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    yield path, as_text(value)
    inner: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict | list):
        inner = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in inner:
        yield from _parts(item, f"{path}.{key}")


def _names_the_answer(text: str, example: Example) -> bool:
    if text and (text == example.target or gold_in(text) in example.references):
        return True
    return bool(example.choices) and example.answer in Options(example.choices).readings(text).values()


def _recodes_the_answer(field: str, examples: Sequence[Example]) -> bool:
    """Tell whether the field is the answer in other words, as `label_text` is `label`."""
    pairs = {(field_text(example, field), example.answer) for example in examples}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({answer for _, answer in pairs})
    if not (is_one_to_one and 1 < len(pairs) <= len(examples) / ROWS_PER_CLASS):
        return False
    name = field.casefold()
    namesakes = [column for column in examples[0].row if column.casefold() in name or name in column.casefold()]
    return any(_is_the_answer(column, examples) for column in namesakes)


def _require_real_labels(held_out: Survey, training: Sequence[Survey], grader: str) -> None:
    """Refuse a test or validation file whose labels are hidden, or are not those of the training."""
    taught = {gold for survey in training for example in survey.golds for gold in example.references} - {""}
    golds = [example for example in held_out.golds if example.answer]
    unknown = [example for example in golds if not taught.intersection(example.references)]
    if not unknown:
        return
    has_classes = 1 < len(taught) <= min(MOST_CLASSES, sum(survey.size for survey in training) / ROWS_PER_CLASS)
    is_alone = len(golds) == 1 and held_out.size > 1
    hidden = [example for example in unknown if example.answer in PLACEHOLDERS]
    is_plain_label = has_classes and grader not in ("number", "math") and len(unknown) == len(hidden)
    known = f", which no training row has (those have {_listed(taught)})" if taught else ""
    if (hidden and is_alone) or (is_alone and len(taught) > 1 and held_out.size >= FEWEST_ITEMS):
        remedy = "Name a labelled file, or hold items out of `train` with `test_size`."
        raise InputError(
            f"{held_out.source}: every answer is {golds[0].answer[:60]!r}{known}. Its labels seem to be hidden. "
            + (remedy if hidden else f"{remedy} {OWN_TASK}")
        )
    if hidden and is_plain_label:
        raise InputError(
            f"{held_out.source}, {hidden[0].place}: the answer is {hidden[0].answer!r}{known}. Its label seems to be "
            "hidden. Fill it in, or leave such rows out with `filter` and `not`."
        )
    is_extracted = any(example.answer in example.prompt for example in golds if len(example.answer) > 1)
    are_classes = has_classes and len(golds) <= held_out.size / 2 and grader == "exact" and not is_extracted
    are_counts = all(answer.isdigit() for answer in (*taught, *(example.answer for example in golds)))
    if are_classes and not are_counts and len(unknown) == len(golds):
        raise InputError(
            f"{held_out.source}: its answers are {_listed({example.answer for example in golds})}{known}. "
            f"Spell the labels alike in both, if need be with `prepare`. {OWN_TASK}"
        )


def _listed(answers: set[str]) -> str:
    return ", ".join(repr(answer[:30]) for answer in sorted(answers)[:5]) + (" and more" if len(answers) > 5 else "")
