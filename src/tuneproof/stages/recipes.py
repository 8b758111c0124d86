"""A recipe holds everything that can change a stage's result, and nothing else. Its digest is the fingerprint."""

from functools import cached_property
from typing import Literal, Self

from pydantic import Field, JsonValue

from tuneproof.data.columns import Columns
from tuneproof.data.sources import Dataset, Generator
from tuneproof.methods.registry import AnySettings
from tuneproof.proof.thresholds import Thresholds
from tuneproof.settings import Precision
from tuneproof.stages.scores import Overlap
from tuneproof.storage import Frozen, added_later, digest
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.user.child.reward_input import RewardInput
from tuneproof.tasks.user.code import Hiding

Split = Literal["train", "validation", "test", "unlabelled"]
HELD_OUT = ("validation", "test")
NearDuplicates = Literal["remove", "keep"]
GRADING, REWARDING = "judge", "reward judge"
"""The roles that a judge can have in a stage."""


class Recipe(Frozen):
    format: Literal[1] = 1
    code: str
    """The identity of the tuneproof code that the stage runs. See code_lock.py."""
    kind: str

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.plain())

    @property
    def judges(self) -> dict[str, "JudgeRecipe"]:
        """The judges that score its episodes, by role."""
        return {}

    @property
    def models(self) -> dict[str, "AnyModel"]:
        """Its models, by the roles that their folders have in a stage's `files`."""
        return {role: judge.model for role, judge in self.judges.items()}


class DataFile(Frozen):
    suffix: str
    sheet: str | None = None
    encoding: str | None = added_later(None)
    """The encoding that the user named. One that was detected counts through the examples alone."""


class DataFolder(Frozen):
    """A Hugging Face dataset on this machine."""

    config: str | None
    split: str


DataSource = DataFile | DataFolder | Dataset | Generator


class Selection(Frozen):
    """Which rows of a source make a split, and how they become examples."""

    source: DataSource
    mixed_with: tuple[DataSource, ...] = added_later(())
    """The rows of these sources follow those of the first."""
    columns: Columns
    held_out: bool = False
    """If set, only `held_out_size` of the source's prompts are kept."""
    held_out_size: int | float | None = None
    """A number of items, or a fraction of them."""
    limit: int | None = None
    limits_prompts: bool = added_later(False)
    """If set, `limit` counts prompts, and each keeps all its rows, because they are its references."""
    split_seed: int = 0
    images: str | None = None
    """The digest of the image files that the source's rows name."""
    group: str | None = added_later(None)
    near_duplicates: NearDuplicates = added_later("remove")
    software: dict[str, str]


class DataRecipe(Selection, Recipe):
    kind: Literal["data"] = "data"
    examples: str
    """The digest of the split's examples. Other recipes hold it as their `data`, and nothing else of this."""
    rows: str
    """The digest of their rows alone, which tasks with other templates or system messages can share."""
    without: dict[str, str]
    """The digest of each earlier split's prompts. Rows that repeat those are removed."""
    removed: str
    """The digest of the examples together with the near repeats, which the stage lists."""
    overlap: Overlap | None


SamplerName = Literal["transformers", "vllm"]
Quantization = Literal["nf4"]


class HubModel(Frozen):
    id: str
    commit: str


class LocalModel(Frozen):
    content: str
    """The digest of the weights, the config, the tokenizer and the chat template."""


Model = HubModel | LocalModel


class ServedModel(Frozen):
    """A model behind a server."""

    served: str
    """The salted digest of the server's address, which is not for publishing, and of its name for the model."""
    context: int | None
    revision: str | None
    tokenizer: Model | None
    """A chat model has none."""
    extra_body: str | None = added_later(None)
    """The salted digest of the fields that the user adds to each request."""


AnyModel = Model | ServedModel


class JudgeRecipe(Frozen):
    model: AnyModel
    rubric: str
    references: bool
    question: str
    """The digest of tuneproof's own words around the rubric and the reply."""


class CodeRecipe(Frozen):
    """The identity of a grader, a reward, a tool or an environment."""

    name: str
    content: str | None = None
    """The digest of the user's file and of the files that it needs. A built-in grader has none."""
    sandbox_seconds: float | None = None
    """If set, the code executes the model's output, which is wrong if it takes longer than this."""
    hides_reasoning: Hiding = "never"
    packages: dict[str, str] = added_later({})
    """The identity of each package that the code imports. See planning/resolve/imported_packages.py."""
    variables: dict[str, str] = added_later({})
    """The digest of each environment variable that the task names."""
    opened: dict[str, str] = added_later({})
    """A digest for each file that the code opens, once that file has changed. See tasks/user/ledger.py."""
    reward_input: RewardInput | None = added_later(None)
    """The form that a function for trl gets."""
    judge: JudgeRecipe | None = added_later(None)
    code: str | None = added_later(None)
    """The identity of a built-in grader's code. See code_lock.py."""

    @property
    def key(self) -> str:
        return f"{self.name}/{self.content}"

    def __hash__(self) -> int:
        return hash(self.key)


def _grading(grader: CodeRecipe) -> dict[str, JudgeRecipe]:
    return {GRADING: grader.judge} if grader.judge else {}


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
    """The task's tools and its environment. The field keeps the name under which it is stored."""
    target: TargetRecipe | None = None
    """Only a stage that samples has a target."""
    image_options: dict[str, JsonValue] = Field(default_factory=dict)
    processor: str | None = None
    """The digest of a local model's image processor."""
    pools_references: bool = added_later(False)
    """If set, the rows that repeat a prompt are sampled as one example, which has the answers of them all."""

    @property
    def models(self) -> dict[str, AnyModel]:
        """The target's model and its classifier, where they are no code."""
        models: dict[str, AnyModel] = {}
        if self.target and not isinstance(self.target.model, CodeRecipe):
            models["target"] = self.target.model
        if self.target and isinstance(self.target.scorer, ClassifierRecipe):
            models["scorer"] = self.target.scorer.model
        return models


class Decoding(Frozen):
    """The rules for every sampled turn, in training and in evaluation alike."""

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
    """If set, the model is loaded with its vision tower."""
    sampler: SamplerName = "transformers"
    container: str | None = None
    """The definition of the image that the stage runs in."""
    quantization: Quantization | None = added_later(None)
    """How the frozen weights are held. `precision` is then that of the arithmetic."""

    def of_a_helper(self) -> Self:
        """Return the runtime of a judge or a target, which sees no images and is never quantised."""
        return self.replace(vision=False, quantization=None)


class GpuLayout(Frozen):
    """How a training is spread over GPUs, or on a CPU over processes."""

    ranks: int = 1
    teachers: int = 0
    nodes: int = 1
    sequence_parallel: int = 1


class TeacherRecipe(Frozen):
    model: AnyModel
    train: str | None
    prompt: PromptRecipe | None = added_later(None)
    """What a prompted run is shown when it teaches."""
    thinking: bool | None = added_later(None)
    """That run's own setting, if it has one."""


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

    @property
    def judges(self) -> dict[str, JudgeRecipe]:
        judges = [part.scorer.judge for part in self.components.values() if part.scorer.judge]
        return {REWARDING: judges[-1]} if judges else {}


class Lora(Frozen):
    rank: int
    alpha: float
    modules: tuple[str, ...] | None
    """None stands for every linear layer."""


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
    prompt: PromptRecipe | None = added_later(None)
    """That of a prompted run, of a whole imported model, or of an adapter that is not asked as the task is."""
    imported: str | None = added_later(None)
    """The digest of the files of an adapter that was made elsewhere."""
    merged_from: Model | None = added_later(None)
    """The base of an imported model that `export` merged."""
    seen: str | None = added_later(None)
    """The digest of what is known of the items that a model from elsewhere trained on. See `Seen` in scores.py."""
    metric: str = added_later("mean")

    @property
    def judges(self) -> dict[str, JudgeRecipe]:
        return _grading(self.grader)

    @property
    def models(self) -> dict[str, AnyModel]:
        return {"model": self.model, **self.prompting.models, **super().models}


class Validation(Frozen):
    """How a training scores its adapter on the validation split as it goes, and which one it keeps."""

    every: int
    keep: Literal["last", "best"]
    evaluation: EvalRecipe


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
    """The fingerprint of the stage in which a teacher wrote the replies."""
    unlabelled: str | None = added_later(None)
    """The digest of the prompts without answers that it samples on too. If it has no others, `data` is the same."""
    layout: GpuLayout = GpuLayout()
    validation: Validation | None = added_later(None)
    runtime: Runtime

    @property
    def judges(self) -> dict[str, JudgeRecipe]:
        """A training's grader is that of its validation."""
        return (self.validation.evaluation.judges if self.validation else {}) | super().judges

    @property
    def models(self) -> dict[str, AnyModel]:
        teacher = {"teacher": self.teacher.model} if self.teacher else {}
        return {"model": self.model, **teacher, **self.prompting.models, **super().models}


class ProveRecipe(Recipe):
    kind: Literal["prove"] = "prove"
    model: Model
    train: str
    thresholds: Thresholds
    runtime: Runtime
    engine: str
    """The digest of the evaluation engine's identity and runtime, which is all that the reload depends on."""

    @property
    def models(self) -> dict[str, AnyModel]:
        return {"model": self.model}


class BaselineRecipe(Recipe):
    kind: Literal["eval"] = "eval"
    level: Literal["chance", "majority", "words"]
    data: str
    answers: str
    """The guesses are the answers of the examples with this digest."""
    grader: CodeRecipe
    per_class: bool
    software: dict[str, str] = Field(default_factory=dict)
    runtime: Runtime | None = added_later(None)
    """Only a baseline that a judge grades loads a model."""
    metric: str = added_later("mean")

    @property
    def judges(self) -> dict[str, JudgeRecipe]:
        return _grading(self.grader)


class TrialRecipe(Recipe):
    """The recipe of the stage in which a judge proves itself."""

    kind: Literal["trial"] = "trial"
    grader: CodeRecipe
    data: str
    more_data: str | None
    """If the held-out split is small, this is the digest of the training examples that fill it up."""
    runtime: Runtime

    @property
    def judges(self) -> dict[str, JudgeRecipe]:
        return _grading(self.grader)


class ChooseRecipe(Recipe):
    kind: Literal["choose"] = "choose"
    candidates: list[list[tuple[str | None, str]]]
    """The fingerprints of each candidate's proof, if any, and validation score. It is stored as a list of one pair."""


class RaceRecipe(Recipe):
    """The recipe of one decision of a race. Its outcome also depends on the pace, which the stage stores."""

    kind: Literal["race"] = "race"
    budget: float
    margin: float
    entrants: str
    """The digest of the runs, with all that they set."""
    previous: str | None
    candidates: list[tuple[str | None, str]]
    """The fingerprints of the proof, if any, and of the validation score of each candidate of its round."""


class Inference(Recipe):
    """The recipe of a stage that samples on training prompts from a model that it does not train."""

    model: AnyModel
    train: str | None
    data: str
    temperature: float
    max_new_tokens: int
    prompting: Prompting
    decoding: Decoding
    runtime: Runtime

    @property
    def models(self) -> dict[str, AnyModel]:
        return {"model": self.model, **self.prompting.models, **super().models}


class Draw(Frozen):
    """Some of a split's prompts: it is shuffled by `seed`, and `count` are taken after the first `skipped`."""

    seed: int
    count: int
    skipped: int = 0


class TeachRecipe(Inference, Rewarded):
    """A teacher's replies are judged by the `grader`, and those of a run that teaches itself by the `reward`."""

    kind: Literal["teach"] = "teach"
    attempts: int
    grader: CodeRecipe | None
    reward: CodeRecipe | tuple[Component, ...] | None = added_later(None)
    prompt: PromptRecipe | None = added_later(None)
    """What a prompted run is shown when it teaches."""
    draw: Draw | None = added_later(None)
    """None stands for all prompts, in their order."""
    unlabelled: str | None = added_later(None)
    """As in `TrainRecipe`."""
    keeps_unverified: bool = added_later(False)
    """The grader needs a gold, so the replies to the unlabelled prompts are kept as they come."""

    @property
    def judges(self) -> dict[str, JudgeRecipe]:
        return _grading(self.grader) if self.grader else super().judges


class GateRecipe(Inference, Rewarded):
    kind: Literal["gate"] = "gate"
    prompts: int
    group_size: int
