"""The schema of the pipeline file."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, JsonValue, Tag, model_validator

from tuneproof.recipe.other_models import NameOrServer, UnderTest
from tuneproof.recipe.recipes import Backend, Sampler
from tuneproof.recipe.settings import Count, Dpo, Grpo, Name, NonNegative, Opd, Positive, Ppo, Settings, Sft, Thresholds
from tuneproof.recipe.task_data import TaskData
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.graders.built_in import SUCCESS

BASE = "base"
"""The run name of the untrained model."""


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice")
    return values


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Names = Annotated[list[Name], BeforeValidator(_listed), Field(min_length=1), AfterValidator(_distinct)]
Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1), AfterValidator(_distinct)]
Reward = Annotated[
    Annotated[Name, Tag("<name>")] | Annotated[dict[Name, float], Field(min_length=1), Tag("<weights>")],
    Discriminator(lambda value: "<weights>" if isinstance(value, dict) else "<name>"),
]
USUAL_TURNS = 5


class Task(TaskData):
    grader: Name = "exact"
    reward: Reward | None = None
    tools: Names | None = None
    environment: Name | None = None
    under_test: UnderTest | None = None
    tree_width: Count = 1
    """In evaluation, the sampled probes at each turn."""
    max_turns: Count | None = None
    executes_output: bool | None = None
    """Where the task's code could run the model's output, this must be stated either way."""
    files: Names | None = None
    """Files and folders that the task's code needs, beside those that it imports."""
    answer_file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    thinking: bool | None = None
    """None leaves it to the chat template."""
    stop: Names | None = None
    constraint: Constraint | None = None
    image_options: dict[str, JsonValue] = Field(default_factory=dict)
    max_new_tokens: Count = 64
    baseline: Literal["chance", "majority"] | None = None
    per_class: bool = True
    pass_at: Annotated[list[Count], BeforeValidator(_listed), AfterValidator(_distinct)] = Field(default_factory=list)
    pass_temperature: Positive = 1.0
    weight: NonNegative = 1.0
    """In the average across tasks."""
    time_limit: Positive = 30.0
    """Seconds that the user's own grader or reward may take for one completion."""

    @model_validator(mode="before")
    @classmethod
    def _graded_by_success(cls, table: Any) -> Any:
        return {"grader": SUCCESS} | table if isinstance(table, dict) and "under_test" in table else table

    @property
    def is_interactive(self) -> bool:
        return bool(self.tools or self.environment or self.under_test)

    @property
    def turns(self) -> int:
        return self.max_turns or (USUAL_TURNS if self.is_interactive else 1)

    def problem(self) -> str | None:
        """Keys that contradict each other."""
        if self.turns > 1 and not self.is_interactive:
            return "max_turns: nothing here answers the model's turn. Add `tools` or an `environment`, or remove it."
        if self.under_test and (self.tools or self.environment or self.baseline):
            return "under_test: the target answers every turn. Remove `tools`, `environment` and `baseline`."
        if self.tree_width > 1 and not self.under_test:
            return "tree_width: only a task with `under_test` is evaluated on a tree. Remove it, or use `pass_at`."
        if self.constraint and self.tools:
            return "constraint: it holds for every turn, so no tool could be called. Remove it or `tools`."
        if self.constraint and self.stop:
            return "stop: it could cut a reply before it meets the `constraint`. Remove one of them."
        if self.image_options and not self.images:
            return "image_options: the task has no images. Set `images`, or remove this key."
        if self.baseline and self.grader == "environment":
            return "baseline: a guess plays no episode for the environment to score. Remove it."
        return self.data_problem()


class Run(Settings):
    """What a run's table holds beside the settings of its method."""

    tasks: Names | None = None
    start_from: Name | None = None
    backend: Backend = "trl"
    gpus: Count | None = None
    """On all nodes together, a teacher's included. None is as few as will do."""
    nodes: Count = 1
    sequence_parallel: Count = 1
    fast_path: bool | None = None
    save_every: Count = 20
    lora_rank: Count | None = None
    lora_alpha: Positive | None = None
    lora_modules: Names | None = None


class SftRun(Run, Sft):
    teacher: NameOrServer | None = None
    """It writes the replies, in the place of the data's."""
    attempts: Count = 4
    teacher_temperature: Positive = 1.0
    score_teacher: bool = True


class GrpoRun(Run, Grpo):
    reward: Reward | None = None
    shuffled_control: bool = False
    """Adds the run NAME-shuffled: this one with `shuffle_rewards`."""
    gate: bool = False
    gate_prompts: Count = 32


class OpdRun(Run, Opd):
    teacher: NameOrServer
    score_teacher: bool = True


class DpoRun(Run, Dpo):
    reward: Reward | None = None


class PpoRun(Run, Ppo):
    backend: Backend = "verl"
    reward: Reward | None = None


AnyRun = SftRun | GrpoRun | OpdRun | DpoRun | PpoRun


class Site(Settings):
    """What a Snakemake profile says about the machines that will run the jobs."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    demands_images: bool = False


class Pipeline(Settings):
    name: Name | None = None
    model: Names
    seeds: Seeds = Field(default=[0])
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    container: Literal["auto", "apptainer", "none"] = "auto"
    container_images: dict[Backend, Name] = Field(default_factory=dict)
    fast_path: bool = True
    sampler: Sampler = "transformers"
    ray_address: Name | None = None
    evaluate_on: Literal["test", "validation"] = "test"
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_listed)] = Field(default_factory=list)
    price_per_hour: NonNegative | None = None
    proof: Thresholds = Thresholds()
    tasks: dict[Name, Task] = Field(min_length=1)
    runs: dict[Name, Annotated[AnyRun, Field(discriminator="method")]] = Field(default_factory=dict)

    def needs(self, run: str) -> dict[str, str]:
        """The runs that must be proved before `run` starts, by the key that names each."""
        table = self.runs[run]
        needed = {"start_from": table.start_from} if table.start_from not in (None, BASE) else {}
        if isinstance(teacher := getattr(table, "teacher", None), str) and teacher in self.runs:
            needed["teacher"] = teacher
        return {key: name for key, name in needed.items() if name}

    def tasks_of(self, run: str) -> list[str]:
        return self.runs[run].tasks or list(self.tasks)
