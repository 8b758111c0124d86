"""Recipes: everything that can change a stage's result, and nothing else. A fingerprint is a recipe's digest."""

from typing import Literal

from tuneproof.recipe.data_recipe import DataRecipe, Recipe
from tuneproof.recipe.settings import Lora, Method, Thresholds
from tuneproof.storage import Frozen

Precision = Literal["fp32", "bf16"]


class HubModel(Frozen):
    id: str
    commit: str


class LocalModel(Frozen):
    content: str
    """Digest of the weights, config, tokenizer and chat template."""


Model = HubModel | LocalModel


class ScorerRecipe(Frozen):
    name: str
    content: str | None = None
    """Digest of the user's file and the files beside it that it imports; None for a built-in grader."""


class Runtime(Frozen):
    device: Literal["cpu", "cuda"]
    precision: Precision
    gpus: int
    fast_path: bool
    software: dict[str, str]


class Teacher(Frozen):
    model: Model
    train: str | None


class TrainRecipe(Recipe):
    kind: Literal["train"] = "train"
    backend: Literal["trl"]
    model: Model
    parent: str | None
    data: str
    seed: int
    settings: Method
    lora: Lora
    max_new_tokens: int | None = None
    reward: ScorerRecipe | None = None
    teacher: Teacher | None = None
    runtime: Runtime


class ProveRecipe(Recipe):
    kind: Literal["prove"] = "prove"
    model: Model
    train: str
    thresholds: Thresholds
    runtime: Runtime
    engine: str
    """Digest of the evaluation engine's code and runtime, which is all that the reload probe depends on."""


class PassAt(Frozen):
    k: tuple[int, ...]
    temperature: float


class EvalRecipe(Recipe):
    kind: Literal["eval"] = "eval"
    model: Model
    train: str | None
    data: str
    grader: ScorerRecipe
    max_new_tokens: int
    per_class: bool
    pass_at: PassAt | None
    runtime: Runtime


class LevelRecipe(Recipe):
    kind: Literal["eval"] = "eval"
    level: Literal["chance", "majority"]
    data: str
    answers: str
    """The data stage whose answers are the guesses."""
    grader: ScorerRecipe
    per_class: bool


class ChooseRecipe(Recipe):
    kind: Literal["choose"] = "choose"
    candidates: list[list[tuple[str, str]]]
    """By candidate and seed, the fingerprints of the proof and of the evaluation on the validation split."""


AnyRecipe = DataRecipe | TrainRecipe | ProveRecipe | EvalRecipe | LevelRecipe | ChooseRecipe
