"""Finds bad input in the stages that are still to do, before any model loads. It writes nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuneproof.data.cells import template_fields
from tuneproof.data.survey import Survey
from tuneproof.errors import InputError, suggest
from tuneproof.planning.checks.answers import check_answers, require_unseen_in
from tuneproof.planning.checks.defaults import require_a_grader_for_labels
from tuneproof.planning.checks.graders import try_grader
from tuneproof.planning.checks.metrics import check_metric
from tuneproof.planning.checks.models import check_models
from tuneproof.planning.checks.tokens import TokenChecks
from tuneproof.planning.plan import Plan
from tuneproof.planning.resolve.judges import require_golds, require_references, require_room
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.chat_templates import check_template
from tuneproof.runtime.containers import own_image
from tuneproof.runtime.driver import driver_problem
from tuneproof.runtime.software import installed_version, trainers_are_installed
from tuneproof.stages.recipes import (
    BaselineRecipe,
    CodeRecipe,
    EvalRecipe,
    Rewarded,
    TargetRecipe,
    TeachRecipe,
    TrainRecipe,
    TrialRecipe,
)
from tuneproof.stages.stage import (
    BaselineStage,
    DataStage,
    EvalStage,
    PlacedStage,
    SamplingStage,
    ScoringStage,
    Stage,
    TeachStage,
    TrainStage,
)
from tuneproof.streams import harmless
from tuneproof.tasks.graders.built_in import ENVIRONMENT
from tuneproof.tasks.metrics import MEAN
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import PROMPT, Prompter, field_text
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.code import NotInstalled
from tuneproof.tasks.user.environment import UserEnvironment, open_environment
from tuneproof.tasks.user.function import TRIED_GOLDS, UserFunction
from tuneproof.tasks.user.process import UserProcess

MOST_CLASSES = 1000


def preflight(plan: Plan, surveys: Surveys) -> None:
    checks, pending = _Checks(plan, surveys), plan.pending()
    validations = filter(None, (stage.validation for stage in pending if isinstance(stage, TrainStage)))
    for stage in [*pending, *validations]:
        if isinstance(stage, DataStage):
            require_a_grader_for_labels(plan, stage, surveys[stage.folder])  # Making the survey checks every row.
        if isinstance(stage, ScoringStage):
            checks.check_task(stage)
        if isinstance(stage, PlacedStage):
            checks.check_models(stage)
        if isinstance(stage, ScoringStage):
            _require_keys(stage)
        if isinstance(stage, TrainStage):
            _require_loggers(stage)


class _Checks:
    """What several stages share is checked once."""

    def __init__(self, plan: Plan, surveys: Surveys) -> None:
        self._plan, self._surveys, self._tokens = plan, surveys, TokenChecks(plan, surveys, self._is_new)
        self._tried: set[str] = set()

    def _is_new(self, *what: object) -> bool:
        is_known = repr(what) in self._tried
        self._tried.add(repr(what))
        return not is_known

    def check_task(self, stage: ScoringStage) -> None:
        """Check the stage's data, and try the code that it runs on it."""
        recipe, data = stage.recipe, stage.inputs["data"]
        survey = self._surveys[data]
        scorers: list[CodeRecipe] = []
        match recipe:
            case EvalRecipe() | BaselineRecipe():
                scorers = [recipe.grader]
            case TeachRecipe() if recipe.grader:
                scorers = [] if recipe.keeps_unverified and recipe.data == recipe.unlabelled else [recipe.grader]
            case TrialRecipe():
                require_golds(stage, [self._surveys[folder] for folder in stage.inputs.values()])
            case Rewarded():
                scorers = [component.scorer for component in recipe.components.values()]
        if isinstance(recipe, TrainRecipe) and not recipe.demonstrations and self._is_new(data, recipe.settings):
            recipe.settings.check_data(survey)
        if isinstance(recipe, EvalRecipe) and recipe.prompt and self._is_new(recipe.prompt, data):
            _try_prompt(stage, recipe.prompt, self._surveys)
        if isinstance(stage, TeachStage | TrainStage) and stage.prompt:
            for prompts in filter(None, map(stage.inputs.get, ("data", "unlabelled"))):
                _require_fields(f"runs.{stage.label.run}.teacher", stage.prompt, self._surveys[prompts])
        if isinstance(recipe, BaselineRecipe) and recipe.level == "words":
            _require_classes(stage, self._surveys[stage.inputs["answers"]])
        for scorer in scorers:
            if not scorer.judge and self._is_new(scorer, data):
                _try_scorer(stage, scorer, survey)
        needs_score = any(scorer.name == ENVIRONMENT and not scorer.content for scorer in scorers)
        if isinstance(stage, TrainStage | EvalStage) and self._is_new(stage.recipe.prompting.world, needs_score):
            _try_environment(stage, needs_score)
        if (
            isinstance(stage, SamplingStage)
            and (target := stage.recipe.prompting.target)
            and self._is_new(target, data)
        ):
            _try_target(stage, target, survey)
        for judge in [scorer.judge for scorer in scorers if scorer.judge]:
            require_references(stage, judge, survey)
        if not isinstance(stage, EvalStage | BaselineStage):
            return
        if self._is_new("answers", data, stage.recipe.grader):
            with _unless_elsewhere():
                check_answers(stage, self._plan, self._surveys)
        if stage.recipe.metric != MEAN and self._is_new(stage.recipe.metric, data, stage.recipe.grader):
            with _unless_elsewhere():
                check_metric(stage, self._plan, self._surveys)

    def check_models(self, stage: PlacedStage) -> None:
        check_models(stage)
        if isinstance(stage, SamplingStage):
            require_room(stage)
            self._tokens.check(stage)
            model, data = stage.files.get("model"), stage.inputs["data"]
            if model and not stage.has_other_model and self._is_new(model, data):
                _try_template(model, self._surveys[data])
        uses_our_cards = stage.gpus and not stage.placement.is_on_a_cluster
        if uses_our_cards and self._is_new("driver", stage.venv, stage.image):
            _check_driver(stage)


def _try_scorer(stage: ScoringStage, scorer: CodeRecipe, survey: Survey) -> None:
    with _unless_elsewhere(), open_scorer(code := stage.locate(scorer), stage.time_limit) as score:
        # A user's reward need not favour the gold answer: the proof judges it by what it does in training.
        if not (isinstance(stage.recipe, Rewarded) and stage.recipe.reward and scorer.content):
            try_grader(code, score, survey)
        elif isinstance(score, UserFunction) and score.is_undecided and survey.golds[0].target:
            _warn_if_it_fails_on_golds(score, survey)


def _try_environment(stage: SamplingStage, needs_score: bool) -> None:
    with _unless_elsewhere(), open_environment(stage.environment_code(), stage.time_limit) as environment:
        if needs_score and isinstance(environment, UserEnvironment) and not environment.has_score:
            raise InputError(f"tasks.{stage.label.task}.environment: it is to grade, so give it a `score` method.")


def _require_keys(stage: ScoringStage) -> None:
    for variable in filter(None, [server.api_key_env for server in stage.servers()]):
        if not os.environ.get(variable, "").strip():
            raise InputError(f"api_key_env: the variable {variable} is not set. Export the key in it.")


def _require_loggers(stage: TrainStage) -> None:
    for logger in stage.report_to:
        if trainers_are_installed() and not installed_version(logger):
            raise InputError(f"report_to: {logger} is not installed. Run `pip install {logger}`, or remove it.")


def _warn_if_it_fails_on_golds(reward: UserFunction, survey: Survey) -> None:
    """This is no refusal: a reward may need whole groups, or a card or a server that only the training has."""
    try:
        reward.try_on_golds(survey.golds[:TRIED_GOLDS])
    except InputError as error:
        print(
            harmless(f"warning: {error} The training will try both forms again, on its first batch."), file=sys.stderr
        )


def _try_template(model: Path, survey: Survey) -> None:
    """Try each order of roles that the sampled prompts have. The renderer rewrites those with tools as it must."""
    for roles in sorted({tuple(turn.role for turn in example.messages) for example in survey.sample}):
        if "tool" not in roles:
            check_template(model, roles)


def _require_fields(table: str, prompt: PromptRecipe, survey: Survey) -> None:
    for key, template in {"template": prompt.template, "prefill": prompt.prefill}.items():
        for field in template_fields(template or ""):
            texts, where = [field_text(example, field) for example in survey.sample], f"{table}.{key}"
            if all(text is None for text in texts):
                remedy = suggest(field, [*survey.sample[0].row, PROMPT])
                raise InputError(f"{where}: {survey.source} has no column {field!r}. {remedy}")
        require_unseen_in(f"{table}.{key}", template, survey.sample)


def _try_prompt(stage: Stage, prompt: PromptRecipe, surveys: Surveys) -> None:
    survey = surveys[stage.inputs["data"]]
    _require_fields(f"runs.{stage.label.run}", prompt, survey)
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
    if not has_unknown_torch and (problem := driver_problem(stage.venv, in_image=bool(image))):
        raise InputError(f"device: {problem}")


def _try_target(stage: ScoringStage, target: TargetRecipe, survey: Survey) -> None:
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
