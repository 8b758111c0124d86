"""Checks, from their configs and the headers of their weights, that a stage's models can do what it asks of them."""

from pathlib import Path

from tuneproof.errors import InputError, suggest
from tuneproof.planning.checks.adapters import misfit
from tuneproof.proof.audit import find_adapter
from tuneproof.runtime import locks
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.chat_templates import check_template
from tuneproof.runtime.model_files import MXFP4, check_model_files, model_types, stored_quantization
from tuneproof.runtime.models import cached_folder, config_folder, read_config, text_config, token_map
from tuneproof.stages.recipes import ClassifierRecipe, HubModel, Model, ServedModel
from tuneproof.stages.stage import PlacedStage, SamplingStage, Stage, TrainStage


def check_models(stage: Stage) -> None:
    """Raise an InputError if a model cannot serve. Of a model that is not downloaded yet, this sees the config."""
    if not isinstance(stage, PlacedStage):
        return
    for role, model in stage.recipe.models.items():
        if not isinstance(model, ServedModel):
            _require_loadable(role, model, stage)
    student, teacher = stage.files.get("model"), stage.files.get("teacher")
    has_images = stage.runtime and stage.runtime.vision
    has_other_model = isinstance(stage, SamplingStage) and stage.has_other_model
    for role, folder in stage.files.items():
        if has_images and role in ("model", "teacher"):
            _require_vision(folder, stage, is_the_student=role == "model" and not has_other_model)
        if role == "scorer" and isinstance(stage, SamplingStage):
            _require_label(folder, stage)
        elif role != "adapter":
            check_template(folder)
    if student and isinstance(stage, TrainStage) and (size := stage.recipe.layout.sequence_parallel) > 1:
        _require_divisible_heads(student, size, stage)
    if student and teacher and isinstance(stage, TrainStage):
        has_same_tokens = student == teacher or token_map(student) == token_map(teacher)
        if problem := stage.recipe.settings.teacher_problem(
            stage.recipe.backend, has_same_tokens, reads_for_itself=bool(stage.server or stage.prompt)
        ):
            raise InputError(f"runs.{stage.label.run}.{problem}")


def _require_loadable(role: str, model: Model, stage: PlacedStage) -> None:
    folder = whole = stage.files.get(role)
    if isinstance(model, HubModel):
        whole = cached_folder(model)
        folder = whole or config_folder(model)
    if not folder:
        return
    name = model.id if isinstance(model, HubModel) else str(folder)
    is_teacher = role == "model" and isinstance(stage, SamplingStage) and stage.runs_a_teacher
    title = f"{'teacher' if is_teacher else role} {name}"
    adapter = find_adapter(stage.files["adapter"]) if role == "model" and "adapter" in stage.files else None
    title = f"runs.{stage.label.run}.model: {name}" if adapter else title
    check_model_files(folder, title, weights=bool(whole), generates=role != "scorer")
    if adapter and (why := misfit(adapter, folder, has_weights=bool(whole))):
        raise InputError(
            f"runs.{stage.label.run}.adapter: it does not fit {name}: {why}. "
            "Name the model that it was trained on as this run's `model`."
        )
    if isinstance(stage, TrainStage) and not BACKENDS[stage.recipe.backend].shares_evaluation_venv:
        _require_known_type(read_config(folder)["model_type"], title, stage)
    if stored_quantization(read_config(folder)) != MXFP4 or role not in ("model", "teacher"):
        return
    if stage.runtime and stage.runtime.quantization:
        raise InputError(f"quantization: {name} is stored in MXFP4, and cannot be quantised again. Remove this key.")
    if isinstance(stage, TrainStage) and BACKENDS[stage.recipe.backend].runs_on_ray:
        raise InputError(
            f"runs.{stage.label.run}.backend: {name} is stored in MXFP4, which {stage.recipe.backend} cannot train. "
            'Set `backend = "trl"`, or name a copy in bf16.'
        )


def _require_known_type(kind: str, title: str, stage: TrainStage) -> None:
    """A backend's own transformers may be older. Until its environment is made, it is the worker that finds out."""
    if not stage.venv or stage.image:
        return
    for transformers in locks.python_of(stage.venv).parents[1].glob("lib/*/site-packages/transformers"):
        if locks.is_ready(stage.venv) and (known := model_types(transformers)) and kind not in known.all:
            version = stage.recipe.runtime.software["transformers"]
            raise InputError(
                f"runs.{stage.label.run}.backend: {stage.recipe.backend} has transformers {version}, which does not "
                f'know the type {kind!r} of the {title}. Set `backend = "trl"`.'
            )


def _require_divisible_heads(folder: Path, size: int, stage: Stage) -> None:
    config = text_config(folder)
    heads = config.get("num_attention_heads") or config.get("n_head") or size
    shared, key = config.get("num_key_value_heads") or heads, f"runs.{stage.label.run}.sequence_parallel"
    if kinds := set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise InputError(f"{key}: the model has {min(kinds)} layers, whose sequences cannot be split. Remove it.")
    if "vision_config" in read_config(folder):
        raise InputError(f"{key}: verl cannot split the sequences of a model that has a vision tower. Remove it.")
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (shared % n == 0 or n % shared == 0)]
    if size not in sizes:
        raise InputError(f"{key}: {heads} heads with {shared} for keys do not split by {size}. Choose from: {sizes}.")


def _require_label(folder: Path, stage: SamplingStage) -> None:
    config, key = read_config(folder), f"tasks.{stage.label.task}.under_test.scorer"
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        raise InputError(f"{key}.classifier: this model classifies no text. Name one that does.")
    labels = list((config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}).values())
    target = stage.recipe.prompting.target
    assert target and isinstance(target.scorer, ClassifierRecipe)
    if (label := target.scorer.label) not in labels:
        raise InputError(f"{key}.label: the classifier has no label {label!r}. {suggest(label, labels)}")


def _require_vision(folder: Path, stage: Stage, is_the_student: bool) -> None:
    if "vision_config" not in read_config(folder) or not any(folder.glob("*processor*")):
        name = stage.label.model if is_the_student else "the teacher"
        raise InputError(
            f"tasks.{stage.label.task}.images: {name} has no vision tower or no image processor. "
            "Choose a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )
