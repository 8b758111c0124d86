"""Finds bad input in the stages that are still to do, before any model loads. Writes nothing."""

from functools import cache
from pathlib import Path
from typing import Any

from tuneproof.errors import InputError
from tuneproof.recipe.data_recipe import DataRecipe
from tuneproof.recipe.environment import installed_version, trainers_are_installed
from tuneproof.recipe.models import token_map
from tuneproof.recipe.plan import Plan
from tuneproof.recipe.recipes import EvalRecipe, LevelRecipe, ScorerRecipe, TrainRecipe
from tuneproof.recipe.stage import Stage
from tuneproof.recipe.survey import Surveys
from tuneproof.tasks.example import Example
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user_function import MissingPackage

USER_GRADER_TRIALS = 20


def preflight(plan: Plan, surveys: Surveys) -> None:
    @cache
    def try_scorer(scorer: ScorerRecipe, file: Path | None, folder: Path | None, time_limit: float) -> None:
        try:
            with open_scorer(scorer.name, file, time_limit) as score:
                if folder and file:
                    _check_user_grader(f"{file}:{scorer.name}", score, surveys[folder].sample[:USER_GRADER_TRIALS])
                elif folder:
                    _check_golds(scorer.name, score, surveys[folder].golds, surveys[folder].source)
        except MissingPackage:
            # Where the trainers are missing too, this is not the environment that will run it.
            if trainers_are_installed():
                raise

    @cache
    def check_answers(folder: Path) -> None:
        _check_answers(surveys[folder].golds, surveys[folder].source)

    for stage in plan.pending():
        recipe, folder = stage.recipe, stage.inputs.get("data", stage.folder)
        match recipe:
            case DataRecipe():
                surveys[folder]
            case EvalRecipe() | LevelRecipe():
                try_scorer(recipe.grader, stage.files.get("grader"), folder, stage.time_limit)
            case TrainRecipe(reward=ScorerRecipe() as reward):
                # A user's reward need not favour the gold answer: the proof judges it by what it does in training.
                file = stage.files.get("reward")
                try_scorer(reward, file, None if file else folder, stage.time_limit)
            case TrainRecipe() if recipe.settings.method == "sft":
                check_answers(folder)
        check_teacher(stage)
        for logger in stage.report_to:
            if trainers_are_installed() and not installed_version(logger):
                raise InputError(f"report_to: {logger} is not installed. Run `pip install {logger}`, or remove it.")


def check_teacher(stage: Stage) -> None:
    """Does nothing until both models are on this machine."""
    student, teacher = stage.files.get("model"), stage.files.get("teacher")
    if student and teacher and student != teacher and token_map(student) != token_map(teacher):
        raise InputError(
            f"runs.{stage.label.run}.teacher: its tokenizer or vocabulary size differs from that of "
            f"{stage.label.model}, so their log-probs do not compare. Choose a teacher of the same family, or a run."
        )


def _check_answers(examples: list[Example], source: str) -> None:
    if not any(example.answer for example in examples):
        raise InputError(f"{source}: no answers found among {list(examples[0].row)}. Name their column with `answer`.")
    if blank := next((example for example in examples if not example.answer), None):
        raise InputError(f"{source}, {blank.place}: the answer is empty. Fill it in or remove the row.")


def _check_golds(name: str, score: Any, examples: list[Example], source: str) -> None:
    _check_answers(examples, source)
    for example, value in zip(examples, score(examples, [example.answer for example in examples]), strict=True):
        if value != 1:
            raise InputError(
                f"{source}, {example.place}: the {name!r} grader cannot read the answer {example.answer[:60]!r}. "
                "Correct the answer, or choose another `grader`."
            )


def _check_user_grader(name: str, score: Any, examples: list[Example]) -> None:
    gold, empty = score(examples, [example.target for example in examples]), score(examples, [""] * len(examples))
    if invalid := [value for value in gold + empty if not 0 <= value <= 1]:
        raise InputError(f"{name}: a grader must return a number from 0 to 1, but it gave {invalid[0]}. Mend it.")
    if all(value == 1 for value in empty):
        raise InputError(f"{name}: the grader gives an empty answer full marks. Make it reject one.")
    if any(example.answer for example in examples) and not any(map(float.__gt__, gold, empty)):
        raise InputError(f"{name}: the grader scores no gold answer above an empty one. Make it accept the golds.")
