"""The schema of the pipeline file, which loading.py validates a file against. The runs' tables come from methods/."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from tuneproof.config.task_data import TaskData
from tuneproof.methods.registry import AnyRun
from tuneproof.proof.thresholds import Thresholds
from tuneproof.settings import (
    Count,
    Name,
    Names,
    NonNegative,
    Positive,
    RewardNames,
    Settings,
    as_list,
    require_distinct,
)
from tuneproof.stages.recipes import SamplerName
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.graders.built_in import SUCCESS
from tuneproof.tasks.other_models import UnderTest

BASE = "base"
"""The untrained model has this name among the runs."""


Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1), AfterValidator(require_distinct)]
USUAL_TURNS = 5


class Task(TaskData):
    grader: Name = "exact"
    reward: RewardNames | None = None
    tools: Names | None = None
    environment: Name | None = None
    under_test: UnderTest | None = None
    tree_width: Count = 1
    """An evaluation samples this many probes at each turn."""
    max_turns: Count | None = None
    executes_output: bool | None = None
    """Where the task's code could run the model's output, this must be stated either way."""
    files: Names | None = None
    """The task's code needs these files and folders, beside those that it imports."""
    answer_file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    thinking: bool | None = None
    """None leaves it to the chat template."""
    stop: Names | None = None
    constraint: Constraint | None = None
    image_options: dict[str, JsonValue] = Field(default_factory=dict)
    max_new_tokens: Count = 64
    baseline: Literal["chance", "majority"] | None = None
    per_class: bool = True
    pass_at: Annotated[list[Count], BeforeValidator(as_list), AfterValidator(require_distinct)] = Field(
        default_factory=list
    )
    pass_temperature: Positive = 1.0
    weight: NonNegative = 1.0
    """This is the task's weight in the average across tasks."""
    time_limit: Positive = 30.0
    """The user's own grader or reward may take this many seconds for one completion."""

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
        """Return "key: what is wrong. The remedy." if keys contradict each other."""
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
            return "baseline: a guess makes no episode for the environment to score. Remove it."
        return self.data_problem()


class Site(Settings):
    """This is what a Snakemake profile says about the machines that will run the jobs."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    demands_images: bool = False


class Pipeline(Settings):
    name: Name | None = None
    model: Names
    seeds: Seeds = Field(default=[0])
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    container: Literal["auto", "apptainer", "none"] = "auto"
    container_images: dict[Name, Name] = Field(default_factory=dict)
    fast_path: bool = True
    sampler: SamplerName = "transformers"
    ray_address: Name | None = None
    evaluate_on: Literal["test", "validation"] = "test"
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = Field(default_factory=list)
    price_per_hour: NonNegative | None = None
    proof: Thresholds = Thresholds()
    tasks: dict[Name, Task] = Field(min_length=1)
    runs: dict[Name, AnyRun] = Field(default_factory=dict)

    def needs(self, run: str) -> dict[str, str]:
        """Return the runs that must be proved before `run` starts, by the key that names each."""
        table = self.runs[run]
        needed = {"start_from": table.start_from} if table.start_from not in (None, BASE) else {}
        if isinstance(teacher := table.named_teacher, str) and teacher in self.runs:
            needed["teacher"] = teacher
        return {key: name for key, name in needed.items() if name}

    def tasks_of(self, run: str) -> list[str]:
        return self.runs[run].tasks or list(self.tasks)
