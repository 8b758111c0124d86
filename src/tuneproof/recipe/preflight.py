"""Finds bad input in the stages that are still to do, before any model loads. Writes nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuneproof.errors import InputError, suggest
from tuneproof.recipe.data_recipe import DataRecipe
from tuneproof.recipe.environment import installed_version, trainers_are_installed
from tuneproof.recipe.grader_trial import require_answers, try_grader
from tuneproof.recipe.models import token_map
from tuneproof.recipe.plan import Plan
from tuneproof.recipe.recipes import CodeRecipe, EvalRecipe, LevelRecipe, Rewarded, TeachRecipe, TrainRecipe
from tuneproof.recipe.settings import Dpo, Opd
from tuneproof.recipe.stage import Job, Stage
from tuneproof.recipe.survey import Surveys
from tuneproof.tasks.graders.built_in import ENVIRONMENT
from tuneproof.tasks.preferences import rejected_reply
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.code import NotInstalled
from tuneproof.tasks.user.world import UserWorld, open_world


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
                surveys[folder]
            case EvalRecipe() | LevelRecipe() | TeachRecipe():
                scorers = [recipe.grader]
            case TrainRecipe() if recipe.settings.method == "sft" and not recipe.demonstrations and is_new(folder):
                require_answers(surveys[folder], for_teaching=True)
            case TrainRecipe(settings=Dpo(pairs="data", rejected=column)) if is_new(folder, column):
                require_answers(surveys[folder], for_teaching=True)
                with _in(surveys[folder].source):
                    for example in surveys[folder].golds:
                        rejected_reply(example, column)
            case Rewarded():
                scorers = [component.scorer for component in recipe.components.values()]
        # A user's reward need not favour the gold answer: the proof judges it by what it does in training.
        is_reward = isinstance(recipe, Rewarded)
        for scorer in [scorer for scorer in scorers if is_new(scorer, folder)]:
            with _unless_elsewhere(), open_scorer(code := stage.locate(scorer), stage.time_limit) as score:
                if not (is_reward and scorer.content):
                    try_grader(code, score, surveys[folder])
        needs_score = any(scorer.name == ENVIRONMENT and not scorer.content for scorer in scorers)
        if isinstance(recipe, TrainRecipe | EvalRecipe) and is_new(recipe.prompting.world, needs_score):
            with _unless_elsewhere(), open_world(stage.world(), stage.time_limit) as world:
                if needs_score and isinstance(world, UserWorld) and not world.has_score:
                    raise InputError(
                        f"tasks.{stage.label.task}.environment: it is to grade, so give it a `score` method."
                    )
        check_models(stage)
        for variable in filter(None, [server.api_key_env for server in (stage.server, stage.target_server) if server]):
            if not os.environ.get(variable, "").strip():
                raise InputError(f"api_key_env: the variable {variable} is not set. Export the key in it.")
        for logger in stage.report_to:
            if trainers_are_installed() and not installed_version(logger):
                raise InputError(f"report_to: {logger} is not installed. Run `pip install {logger}`, or remove it.")


@contextmanager
def _in(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}, {error}") from None


@contextmanager
def _unless_elsewhere() -> Iterator[None]:
    """Where the trainers are missing too, this is not the environment that will run the user's code."""
    try:
        yield
    except NotInstalled:
        if trainers_are_installed():
            raise


def check_models(stage: Stage) -> None:
    """Does nothing until the models are on this machine."""
    recipe, student, teacher = stage.recipe, stage.files.get("model"), stage.files.get("teacher")
    has_images = getattr(getattr(recipe, "runtime", None), "vision", False)
    for role, folder in stage.files.items():
        if has_images and role in ("model", "teacher"):
            _require_vision(folder, stage, is_the_student=role == "model" and not stage.is_a_teachers)
        if role == "scorer":
            _require_label(folder, stage)
    if student and isinstance(recipe, TrainRecipe) and (size := recipe.layout.sequence_parallel) > 1:
        _require_divisible_heads(student, size, stage)
    if not (student and teacher and isinstance(recipe, TrainRecipe) and isinstance(recipe.settings, Opd)):
        return
    key, is_same = f"runs.{stage.label.run}.estimator", student == teacher or token_map(student) == token_map(teacher)
    if recipe.settings.estimator == "full" and not is_same:
        raise InputError(
            f"{key}: the teacher's tokenizer or vocabulary size differs from that of {stage.label.model}, so their "
            'whole distributions do not compare. Set `estimator = "sampled"`.'
        )
    if recipe.settings.estimator == "auto" and recipe.backend == "verl" and is_same and not stage.server:
        raise InputError(f'{key}: with this teacher it means "full", which verl lacks. Set `estimator = "sampled"`.')


def _require_divisible_heads(folder: Path, size: int, stage: Stage) -> None:
    config = (whole := json.loads((folder / "config.json").read_bytes())).get("text_config", whole)
    heads = config.get("num_attention_heads") or config.get("n_head") or size
    shared, key = config.get("num_key_value_heads") or heads, f"runs.{stage.label.run}.sequence_parallel"
    if kinds := set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise InputError(f"{key}: the model has {min(kinds)} layers, whose sequences cannot be split. Remove it.")
    sizes = [one for one in range(1, heads + 1) if heads % one == 0 and (shared % one == 0 or one % shared == 0)]
    if size not in sizes:
        raise InputError(f"{key}: {heads} heads with {shared} for keys do not split by {size}. Choose from: {sizes}.")


def _require_label(folder: Path, stage: Job[Any]) -> None:
    config, key = json.loads((folder / "config.json").read_bytes()), f"tasks.{stage.label.task}.under_test.scorer"
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        raise InputError(f"{key}.classifier: this model classifies no text. Name one that does.")
    labels = list((config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}).values())
    if (label := stage.recipe.prompting.target.scorer.label) not in labels:
        raise InputError(f"{key}.label: the classifier has no label {label!r}. {suggest(label, labels)}")


def _require_vision(folder: Path, stage: Stage, is_the_student: bool) -> None:
    if "vision_config" not in json.loads((folder / "config.json").read_bytes()) or not any(folder.glob("*processor*")):
        name = stage.label.model if is_the_student else "the teacher"
        raise InputError(
            f"tasks.{stage.label.task}.images: {name} has no vision tower or no image processor. "
            "Choose a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )
