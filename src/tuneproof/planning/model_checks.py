"""Checks, from their config files alone, that a stage's models can do what it asks of them."""

from pathlib import Path
from typing import Any

from tuneproof.errors import InputError, suggest
from tuneproof.runtime.models import read_config, text_config, token_map
from tuneproof.stages.job import Job, Stage
from tuneproof.stages.recipes import TrainRecipe


def check_models(stage: Stage) -> None:
    """Raise an InputError if a model cannot serve. This does nothing until the models are on this machine."""
    recipe, student, teacher = stage.recipe, stage.files.get("model"), stage.files.get("teacher")
    has_images = getattr(getattr(recipe, "runtime", None), "vision", False)
    for role, folder in stage.files.items():
        if has_images and role in ("model", "teacher"):
            _require_vision(folder, stage, is_the_student=role == "model" and not stage.runs_a_teacher)
        if role == "scorer":
            _require_label(folder, stage)
    if student and isinstance(recipe, TrainRecipe) and (size := recipe.layout.sequence_parallel) > 1:
        _require_divisible_heads(student, size, stage)
    if student and teacher and isinstance(recipe, TrainRecipe):
        has_same_tokens = student == teacher or token_map(student) == token_map(teacher)
        if problem := recipe.settings.teacher_problem(recipe.backend, has_same_tokens, is_served=bool(stage.server)):
            raise InputError(f"runs.{stage.label.run}.{problem}")


def _require_divisible_heads(folder: Path, size: int, stage: Stage) -> None:
    config = text_config(folder)
    heads = config.get("num_attention_heads") or config.get("n_head") or size
    shared, key = config.get("num_key_value_heads") or heads, f"runs.{stage.label.run}.sequence_parallel"
    if kinds := set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise InputError(f"{key}: the model has {min(kinds)} layers, whose sequences cannot be split. Remove it.")
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (shared % n == 0 or n % shared == 0)]
    if size not in sizes:
        raise InputError(f"{key}: {heads} heads with {shared} for keys do not split by {size}. Choose from: {sizes}.")


def _require_label(folder: Path, stage: Job[Any]) -> None:
    config, key = read_config(folder), f"tasks.{stage.label.task}.under_test.scorer"
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        raise InputError(f"{key}.classifier: this model classifies no text. Name one that does.")
    labels = list((config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}).values())
    if (label := stage.recipe.target.scorer.label) not in labels:
        raise InputError(f"{key}.label: the classifier has no label {label!r}. {suggest(label, labels)}")


def _require_vision(folder: Path, stage: Stage, is_the_student: bool) -> None:
    if "vision_config" not in read_config(folder) or not any(folder.glob("*processor*")):
        name = stage.label.model if is_the_student else "the teacher"
        raise InputError(
            f"tasks.{stage.label.task}.images: {name} has no vision tower or no image processor. "
            "Choose a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )
