"""Finds bad input in the stages that are still to do, before any model loads. It writes nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tuneproof.data.survey import Survey
from tuneproof.errors import InputError
from tuneproof.planning.grader_checks import try_grader
from tuneproof.planning.model_checks import check_models
from tuneproof.planning.plan import Plan
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.software import installed_version, trainers_are_installed
from tuneproof.stages.job import Stage
from tuneproof.stages.recipes import (
    BaselineRecipe,
    CodeRecipe,
    DataRecipe,
    EvalRecipe,
    Rewarded,
    TargetRecipe,
    TeachRecipe,
    TrainRecipe,
)
from tuneproof.tasks.graders.built_in import ENVIRONMENT
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.code import NotInstalled
from tuneproof.tasks.user.environment import UserEnvironment, open_environment
from tuneproof.tasks.user.process import UserProcess


def preflight(plan: Plan, surveys: Surveys) -> None:
    tried: set[object] = set()

    def is_new(*what: object) -> bool:
        is_known = what in tried
        tried.add(what)
        return not is_known

    for stage in plan.pending():
        recipe, folder = stage.recipe, stage.inputs.get("data", stage.folder)
        scorers: list[CodeRecipe] = []
        match recipe:
            case DataRecipe():
                surveys[folder]  # Making the survey reads and checks every row.
            case EvalRecipe() | BaselineRecipe() | TeachRecipe():
                scorers = [recipe.grader]
            case Rewarded():
                scorers = [component.scorer for component in recipe.components.values()]
        if isinstance(recipe, TrainRecipe) and not recipe.demonstrations and is_new(folder, recipe.settings):
            recipe.settings.check_data(surveys[folder])
        # A user's reward need not favour the gold answer: the proof judges it by what it does in training.
        is_reward = isinstance(recipe, Rewarded)
        for scorer in [scorer for scorer in scorers if is_new(scorer, folder)]:
            with _unless_elsewhere(), open_scorer(code := stage.locate(scorer), stage.time_limit) as score:
                if not (is_reward and scorer.content):
                    try_grader(code, score, surveys[folder])
        needs_score = any(scorer.name == ENVIRONMENT and not scorer.content for scorer in scorers)
        if isinstance(recipe, TrainRecipe | EvalRecipe) and is_new(recipe.prompting.world, needs_score):
            with _unless_elsewhere(), open_environment(stage.environment_code(), stage.time_limit) as environment:
                if needs_score and isinstance(environment, UserEnvironment) and not environment.has_score:
                    key = f"tasks.{stage.label.task}.environment"
                    raise InputError(f"{key}: it is to grade, so give it a `score` method.")
        if (target := recipe.target) and is_new(target, folder):
            _try_target(stage, target, surveys[folder])
        check_models(stage)
        for variable in filter(None, [server.api_key_env for server in (stage.server, stage.target_server) if server]):
            if not os.environ.get(variable, "").strip():
                raise InputError(f"api_key_env: the variable {variable} is not set. Export the key in it.")
        for logger in stage.report_to:
            if trainers_are_installed() and not installed_version(logger):
                raise InputError(f"report_to: {logger} is not installed. Run `pip install {logger}`, or remove it.")


def _try_target(stage: Stage, target: TargetRecipe, survey: Survey) -> None:
    with _unless_elsewhere():
        if isinstance(target.model, CodeRecipe):
            UserProcess("target", [stage.code[target.model.key]], stage.time_limit).close()
        if isinstance(target.scorer, CodeRecipe):
            with open_scorer(code := stage.locate(target.scorer), stage.time_limit) as score:
                if isinstance(code, str):
                    try_grader(code, score, survey)


@contextmanager
def _unless_elsewhere() -> Iterator[None]:
    """Forgive a missing package if the trainers are missing too: then another environment runs the user's code."""
    try:
        yield
    except NotInstalled:
        if trainers_are_installed():
            raise
