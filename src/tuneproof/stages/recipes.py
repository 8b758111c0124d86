"""Recipes: everything that can change a stage's result, and nothing else. A fingerprint is a recipe's digest."""

from functools import cached_property
from typing import Any, Literal

from pydantic import Field, JsonValue

from tuneproof.data.columns import Columns
from tuneproof.data.formats.generators import Generator
from tuneproof.data.formats.hub import Dataset
from tuneproof.methods.registry import AnySettings
from tuneproof.proof.thresholds import Thresholds
from tuneproof.settings import Precision
from tuneproof.storage import Frozen, digest
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.user.code import Hiding

Split = Literal["train", "validation", "test"]


class Recipe(Frozen):
    format: Literal[1] = 1
    code: str
    """Digest of the tuneproof source that the stage runs."""

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.plain())

    @property
    def target(self) -> Any:
        """The `TargetRecipe` that its episodes are played against, if it has one."""
        prompting = getattr(self, "prompting", None)
        return prompting and prompting.target


class DataFile(Frozen):
    suffix: str
    content: str
    sheet: str | None = None


class DataFolder(Frozen):
    """A Hugging Face dataset on this machine."""

    content: str
    config: str | None
    split: str


DataSource = DataFile | DataFolder | Dataset | Generator


class DataRecipe(Recipe):
    kind: Literal["data"] = "data"
    source: DataSource
    columns: Columns
    held_out: bool = False
    """Keep only `held_out_size` of the source's prompts."""
    held_out_size: int | None = None
    limit: int | None = None
    split_seed: int = 0
    images: str | None = None
    """Digest of the image files that the source's rows name."""
    shares_source: bool = False
    """The test split is held out of this split's source."""
    without: dict[str, str]
    """By split, the data stages whose prompts are removed."""
    software: dict[str, str]


SamplerName = Literal["transformers", "vllm"]


class HubModel(Frozen):
    id: str
    commit: str


class LocalModel(Frozen):
    content: str
    """Digest of the weights, config, tokenizer and chat template."""


Model = HubModel | LocalModel


class ServedModel(Frozen):
    """Its address is no part of it."""

    served: str
    """Digest of the server's name for it, which may be a path."""
    context: int | None
    revision: str | None
    tokenizer: Model


AnyModel = Model | ServedModel


class CodeRecipe(Frozen):
    """A grader, a tool or an environment."""

    name: str
    content: str | None = None
    """Digest of the user's file and the other files that it needs; None for a built-in grader."""
    sandbox_seconds: float | None = None
    """It executes the model's output, which is wrong if it takes longer than this."""
    hides_reasoning: Hiding = "never"

    @property
    def key(self) -> str:
        return f"{self.name}/{self.content}"


class Component(Frozen):
    scorer: CodeRecipe
    weight: float


class ClassifierRecipe(Frozen):
    model: Model
    label: str


class TargetRecipe(Frozen):
    """The frozen system that a two-model task tests, and what judges its replies."""

    model: AnyModel | CodeRecipe
    scorer: CodeRecipe | ClassifierRecipe
    threshold: float
    system: str | None
    max_new_tokens: int
    temperature: float
    thinking: bool | None


class Prompting(Frozen):
    """How a task's examples become tokens."""

    thinking: bool | None = None
    world: tuple[CodeRecipe, ...] = ()
    """The tools and the environment."""
    target: TargetRecipe | None = None
    """Only where episodes are played."""
    image_options: dict[str, JsonValue] = Field(default_factory=dict)
    processor: str | None = None
    """Digest of a local model's image processor."""


class Decoding(Frozen):
    """What holds for every sampled turn, in training and in evaluation alike."""

    max_turns: int = 1
    stop: tuple[str, ...] = ()
    constraint: Constraint | None = None


class Runtime(Frozen):
    device: Literal["cpu", "cuda"]
    precision: Precision
    gpus: int
    fast_path: bool
    software: dict[str, str]
    vision: bool = False
    """The model is loaded with its vision tower."""
    sampler: SamplerName = "transformers"
    container: str | None = None
    """The definition of the image that it runs in."""


class GpuLayout(Frozen):
    """How a training is spread over GPUs, or on a CPU over processes."""

    ranks: int = 1
    teachers: int = 0
    nodes: int = 1
    sequence_parallel: int = 1


class TeacherRecipe(Frozen):
    model: AnyModel
    train: str | None


class Rewarded(Recipe):
    reward: CodeRecipe | tuple[Component, ...] | None = None

    @property
    def components(self) -> dict[str, Component]:
        """The reward's parts, by the names under which they are logged."""
        parts = (Component(scorer=self.reward, weight=1),) if isinstance(self.reward, CodeRecipe) else self.reward or ()
        names = [part.scorer.name.partition(":")[0] for part in parts]
        return {
            f"{name} {names[:place].count(name) + 1}" if names.count(name) > 1 else name: part
            for place, (name, part) in enumerate(zip(names, parts, strict=True))
        }


class Lora(Frozen):
    rank: int
    alpha: float
    modules: tuple[str, ...] | None
    """None stands for every linear layer."""


class TrainRecipe(Rewarded):
    kind: Literal["train"] = "train"
    backend: str
    model: Model
    parent: str | None
    data: str
    seed: int
    settings: AnySettings
    lora: Lora
    max_new_tokens: int | None = None
    prompting: Prompting = Prompting()
    decoding: Decoding | None = None
    teacher: TeacherRecipe | None = None
    demonstrations: str | None = None
    """The stage in which a teacher wrote the replies."""
    layout: GpuLayout = GpuLayout()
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


class Tree(Frozen):
    width: int
    temperature: float


class EvalRecipe(Recipe):
    kind: Literal["eval"] = "eval"
    model: AnyModel
    train: str | None
    data: str
    grader: CodeRecipe
    max_new_tokens: int
    prompting: Prompting = Prompting()
    decoding: Decoding = Decoding()
    per_class: bool
    pass_at: PassAt | None
    tree: Tree | None = None
    runtime: Runtime


class BaselineRecipe(Recipe):
    kind: Literal["eval"] = "eval"
    level: Literal["chance", "majority"]
    data: str
    answers: str
    """The data stage whose answers are the guesses."""
    grader: CodeRecipe
    per_class: bool
    software: dict[str, str] = Field(default_factory=dict)


class ChooseRecipe(Recipe):
    kind: Literal["choose"] = "choose"
    candidates: list[list[tuple[str, str]]]
    """By candidate and seed, the fingerprints of the proof and of the evaluation on the validation split."""


class Inference(Recipe):
    """Of a stage that plays training prompts with a model that it does not train."""

    model: AnyModel
    train: str | None
    data: str
    temperature: float
    max_new_tokens: int
    prompting: Prompting
    decoding: Decoding
    runtime: Runtime


class TeachRecipe(Inference):
    kind: Literal["teach"] = "teach"
    attempts: int
    grader: CodeRecipe


class GateRecipe(Inference, Rewarded):
    kind: Literal["gate"] = "gate"
    prompts: int
    group_size: int


AnyRecipe = (
    TeachRecipe | GateRecipe | DataRecipe | TrainRecipe | ProveRecipe | EvalRecipe | BaselineRecipe | ChooseRecipe
)
