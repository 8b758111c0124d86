"""Finds bad input in the stages that are still to do, before any model loads. It writes nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuneproof.data.shapes.rows.cells import template_fields
from tuneproof.data.survey import Survey
from tuneproof.errors import InputError, suggest
from tuneproof.planning.checks.answers import check_answers, require_unseen_in
from tuneproof.planning.checks.defaults import require_a_grader_for_labels
from tuneproof.planning.checks.graders import try_grader
from tuneproof.planning.checks.models import check_models
from tuneproof.planning.checks.tokens import TokenChecks
from tuneproof.planning.plan import Plan
from tuneproof.planning.resolve.judges import require_golds, require_references, require_room
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.chat_templates import check_template
from tuneproof.runtime.containers import own_image
from tuneproof.runtime.driver import driver_problem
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
    TrialRecipe,
)
from tuneproof.streams import harmless
from tuneproof.tasks.graders.built_in import ENVIRONMENT
from tuneproof.tasks.prompting import PROMPT, Prompter, PromptRecipe, field_text
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.code import NotInstalled
from tuneproof.tasks.user.environment import UserEnvironment, open_environment
from tuneproof.tasks.user.function import TRIAL_EXAMPLES, UserFunction
from tuneproof.tasks.user.process import UserProcess

MOST_CLASSES = 1000


def preflight(plan: Plan, surveys: Surveys) -> None:
    tried: set[object] = set()

    def is_new(*what: object) -> bool:
        is_known = what in tried
        tried.add(what)
        return not is_known

    token_checks = TokenChecks(plan, surveys)
    pending: list[Any] = plan.pending()
    for stage in [*pending, *filter(None, (stage.validation for stage in pending))]:
        recipe, folder = stage.recipe, stage.inputs.get("data", stage.folder)
        scorers: list[CodeRecipe] = []
        match recipe:
            case DataRecipe():
                require_a_grader_for_labels(plan, stage, surveys[folder])  # Making the survey checks every row.
            case EvalRecipe() | BaselineRecipe() | TeachRecipe():
                scorers = [recipe.grader]
            case TrialRecipe():
                require_golds(stage, [surveys[data] for data in stage.inputs.values()])
            case Rewarded():
                scorers = [component.scorer for component in recipe.components.values()]
        if isinstance(recipe, TrainRecipe) and not recipe.demonstrations and is_new(folder, recipe.settings):
            recipe.settings.check_data(surveys[folder])
        if isinstance(recipe, EvalRecipe) and recipe.prompt and is_new(recipe.prompt, folder):
            _try_prompt(stage, recipe.prompt, surveys)
        if isinstance(recipe, BaselineRecipe) and recipe.level == "words":
            _require_classes(stage, surveys[stage.inputs["answers"]])
        # A user's reward need not favour the gold answer: the proof judges it by what it does in training.
        is_reward = isinstance(recipe, Rewarded)
        for scorer in [scorer for scorer in scorers if not scorer.judge and is_new(scorer, folder)]:
            with _unless_elsewhere(), open_scorer(code := stage.locate(scorer), stage.time_limit) as score:
                if not (is_reward and scorer.content):
                    try_grader(code, score, surveys[folder])
                elif isinstance(score, UserFunction) and score.is_undecided and surveys[folder].golds[0].target:
                    _warn_of_failed_trial(score, surveys[folder])
        needs_score = any(scorer.name == ENVIRONMENT and not scorer.content for scorer in scorers)
        if isinstance(recipe, TrainRecipe | EvalRecipe) and is_new(recipe.prompting.world, needs_score):
            with _unless_elsewhere(), open_environment(stage.environment_code(), stage.time_limit) as environment:
                if needs_score and isinstance(environment, UserEnvironment) and not environment.has_score:
                    key = f"tasks.{stage.label.task}.environment"
                    raise InputError(f"{key}: it is to grade, so give it a `score` method.")
        if (target := recipe.target) and is_new(target, folder):
            _try_target(stage, target, surveys[folder])
        for judge in [scorer.judge for scorer in scorers if scorer.judge]:
            require_references(stage, judge, surveys[folder])
        if isinstance(recipe, EvalRecipe | BaselineRecipe) and is_new("answers", folder, recipe.grader):
            with _unless_elsewhere():
                check_answers(stage, plan, surveys)
        check_models(stage)
        require_room(stage)
        token_checks.check(stage)
        model = None if stage.runs_a_teacher else stage.files.get("model")
        if model and "data" in stage.inputs and is_new(model, folder):
            _try_template(model, surveys[folder])
        if stage.gpus and is_new("driver", stage.environment, stage.image):
            _check_driver(stage)
        servers = [stage.server, stage.target_server, *(judge.server for judge in stage.judges.values())]
        for variable in filter(None, [server.api_key_env for server in servers if server]):
            if not os.environ.get(variable, "").strip():
                raise InputError(f"api_key_env: the variable {variable} is not set. Export the key in it.")
        for logger in stage.report_to:
            if trainers_are_installed() and not installed_version(logger):
                raise InputError(f"report_to: {logger} is not installed. Run `pip install {logger}`, or remove it.")


def _warn_of_failed_trial(reward: UserFunction, survey: Survey) -> None:
    """This is no refusal: a reward may need whole groups, or a card or a server that only the training has."""
    try:
        reward.try_on_golds(survey.golds[:TRIAL_EXAMPLES])
    except InputError as error:
        print(
            harmless(f"warning: {error} The training will try both forms again, on its first batch."), file=sys.stderr
        )


def _try_template(model: Path, survey: Survey) -> None:
    """Try each order of roles that the sampled prompts have. The renderer rewrites those with tools as it must."""
    for roles in sorted({tuple(turn.role for turn in example.messages) for example in survey.sample}):
        if "tool" not in roles:
            check_template(model, roles)


def _try_prompt(stage: Stage, prompt: PromptRecipe, surveys: Surveys) -> None:
    survey = surveys[stage.inputs["data"]]
    for key, template in {"template": prompt.template, "prefill": prompt.prefill}.items():
        for field in template_fields(template or ""):
            texts, where = [field_text(example, field) for example in survey.sample], f"runs.{stage.label.run}.{key}"
            if all(text is None for text in texts):
                remedy = suggest(field, [*survey.sample[0].row, PROMPT])
                raise InputError(f"{where}: {survey.source} has no column {field!r}. {remedy}")
        require_unseen_in(f"runs.{stage.label.run}.{key}", template, survey.sample)
    if prompt.template and not template_fields(prompt.template) and not survey.sample[0].messages[-1].images:
        raise InputError(f"runs.{stage.label.run}.template: it names no column. Write one in braces, or {{{PROMPT}}}.")
    if prompt.shots:
        surveys[stage.inputs["shots"]].require_answers(for_training=True)
    if model := stage.files.get("model"):
        shots = survey.sample[:1] if prompt.shots else []
        if "tool" not in (roles := [turn.role for turn in Prompter(prompt, shots).messages(survey.sample[0])]):
            check_template(model, tuple(roles))


def _require_classes(stage: Stage, survey: Survey) -> None:
    if not 1 < len(survey.golds) <= min(MOST_CLASSES, survey.size / 2):
        raise InputError(
            f"tasks.{stage.label.task}.baseline: 'words' needs 2 to {MOST_CLASSES} classes, each with two examples on "
            f"average, but {survey.size} examples have {len(survey.golds)} different answers. Remove it."
        )


def _check_driver(stage: Stage) -> None:
    image = stage.image
    has_unknown_torch = image and image.definition != own_image(image.lock).definition
    if not has_unknown_torch and (problem := driver_problem(stage.environment, in_image=bool(image))):
        raise InputError(f"device: {problem}")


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
