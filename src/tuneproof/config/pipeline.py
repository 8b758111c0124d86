"""The schema of the pipeline file, which loading.py validates a file against. The runs' tables come from methods/."""

from functools import reduce
from graphlib import TopologicalSorter
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, JsonValue, model_validator

from tuneproof.config.competitors import COMPETITORS, Competitor, PromptRun
from tuneproof.config.task_data import TaskData
from tuneproof.durations import seconds_of
from tuneproof.methods.registry import METHODS
from tuneproof.methods.spec import Run
from tuneproof.proof.thresholds import Thresholds
from tuneproof.settings import (
    Name,
    Names,
    NonNegative,
    Positive,
    Samples,
    Seeds,
    Settings,
    Tokens,
    Turns,
    as_list,
    require_distinct,
)
from tuneproof.stages.recipes import Quantization, SamplerName
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.graders.built_in import ENVIRONMENT, LIKELIHOOD, SUCCESS
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.judge import JUDGE
from tuneproof.tasks.metrics import BALANCED_ACCURACY, F1_OF, MACRO_F1, MEAN
from tuneproof.tasks.other_models import NameOrJudge, RewardNames, UnderTest
from tuneproof.tasks.user.child.reward_input import RewardInput

BASE = "base"
"""The untrained model has this name among the runs."""

USUAL_TURNS = 5
USUAL_MARGIN = 2.0
Baseline = Literal["chance", "majority", "words"]
WORDS = "words"
"""The only baseline whose answer depends on the prompt: a linear model on words."""

RUN_TABLES: dict[str, type[Run | Competitor]] = {name: spec.run_table for name, spec in METHODS.items()}
RUN_TABLES |= COMPETITORS
if TYPE_CHECKING:
    AnyRun = Run | Competitor
else:  # pydantic picks the class by the value of `method`.
    AnyRun = Annotated[reduce(or_, RUN_TABLES.values()), Field(discriminator="method")]


def _variable_names(names: list[str]) -> list[str]:
    if not all(name.isascii() and name.isidentifier() for name in names):
        raise ValueError("Give only the names of environment variables, such as STRICTNESS, without $ or a value")
    return names


def _rising_pair(numbers: list[float]) -> list[float]:
    if len(numbers) != 2 or numbers[0] >= numbers[1]:
        raise ValueError("Give the lowest reward and then the highest, such as [-1, 1]")
    return numbers


def _known_metric(name: str) -> str:
    if name not in (MEAN, MACRO_F1, BALANCED_ACCURACY) and not (name.startswith(F1_OF) and name != F1_OF):
        raise ValueError(
            f"Choose from: {MEAN!r}, which is the mean grade, such as accuracy; {MACRO_F1!r}; {BALANCED_ACCURACY!r}; "
            f"and '{F1_OF}CLASS', with the name of one class"
        )
    return composed(name)


def _a_time(text: Any) -> Any:
    seconds_of(text)
    return text


def _library_of(environment: Any) -> str | None:
    return next((name for name in ("openenv", "verifiers") if str(environment).startswith(f"{name}:")), None)


FOR_A_PACKAGE = ("environment_options", "reward_range", "episodes")
FOR_OWN_ROWS = ("prompt", "template", "answer", "choices")
NEED_A_REPLY = ("tools", "environment", "under_test", "images", "constraint", "stop", "pass_at")


class Task(TaskData):
    grader: NameOrJudge = "exact"
    metric: Annotated[str, AfterValidator(_known_metric)] = MEAN
    """How the grades become one score. Planning checks any but the mean against the data and the grader."""
    reward: RewardNames | None = None
    reward_input: RewardInput | None = None
    """Overrules what planning finds that the task's functions for trl take."""
    tools: Names | None = None
    environment: Name | None = None
    environment_options: dict[str, JsonValue] = Field(default_factory=dict)
    """An environment of OpenEnv or verifiers is made with these arguments. The next two keys are for those too."""
    reward_range: Annotated[list[FiniteFloat], AfterValidator(_rising_pair)] | None = None
    episodes: Annotated[int, Field(ge=2, le=100_000)] | None = None
    under_test: UnderTest | None = None
    tree_width: Samples = 1
    """An evaluation samples this many probes at each turn."""
    max_turns: Turns | None = None
    executes_output: bool | None = None
    """Where the task's code could run the model's output, this must be stated either way."""
    files: Names | None = None
    """The task's code needs these files and folders, beside those that it imports."""
    variables: Annotated[Names, AfterValidator(_variable_names)] | None = None
    """The task's code depends on these environment variables."""
    answer_file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    thinking: bool | None = None
    """None leaves it to the chat template."""
    stop: Names | None = None
    constraint: Constraint | None = None
    image_options: dict[str, JsonValue] = Field(default_factory=dict)
    max_new_tokens: Tokens = 64
    baseline: Annotated[list[Baseline], BeforeValidator(as_list), AfterValidator(require_distinct)] = Field(
        default_factory=list
    )
    also_test: Names | None = None
    """Every run of this task is scored on those tasks too."""
    per_class: bool = True
    pass_at: Annotated[
        list[Samples], BeforeValidator(as_list), Field(max_length=1000), AfterValidator(require_distinct)
    ] = Field(default_factory=list)
    pass_temperature: Positive = 1.0
    weight: NonNegative = 1.0
    """The task's weight in the average across tasks."""
    time_limit: Positive = 30.0
    """The user's own grader or reward may take this many seconds for one completion."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults_that_depend_on_other_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        if _library_of(table.get("environment")):  # It stands for its own rows, until planning lists them.
            table = {"grader": ENVIRONMENT} | ({} if "test" in table else {"train": table["environment"]}) | table
        grader = {"grader": SUCCESS} if "under_test" in table else {}
        return grader | ({} if table.keys() & {"train", "unlabelled"} else {"weight": 0.0}) | table

    @property
    def grader_name(self) -> str:
        return self.grader if isinstance(self.grader, str) else JUDGE

    @property
    def library(self) -> str | None:
        """ "openenv" or "verifiers", if the task's environment is a package that was written for one."""
        return _library_of(self.environment)

    @property
    def has_rows_of_its_environment(self) -> bool:
        return bool(self.library) and self.train == self.environment

    @property
    def is_interactive(self) -> bool:
        return bool(self.tools or self.environment or self.under_test)

    @property
    def turns(self) -> int:
        return self.max_turns or (USUAL_TURNS if self.is_interactive and self.library != "verifiers" else 1)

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
        if self.baseline and not self.train:
            return "baseline: it learns its guesses from `train`, which the task does not have. Remove it."
        if self.also_test and not self.trains:
            return "also_test: nothing trains on this task. Set it on the task that trains, and name this one there."
        if self.grader == LIKELIHOOD and not self.choices:
            return "grader: 'likelihood' weighs the options of each item. Name their column with `choices`."
        for key in NEED_A_REPLY if self.grader == LIKELIHOOD else ():
            if getattr(self, key):
                return f"{key}: with the 'likelihood' grader, the model writes no reply. Remove one of them."
        return self._package_problem() or self.data_problem()

    def _package_problem(self) -> str | None:
        for key in () if self.library else FOR_A_PACKAGE:
            if getattr(self, key):
                return f"{key}: it is for an `environment` of OpenEnv or verifiers, which the task lacks. Remove it."
        for key in ("tools", "images", "unlabelled") if self.library else ():
            if getattr(self, key):
                return f"{key}: an environment of {self.library} cannot be combined with it. Remove it."
        if self.library == "verifiers" and self.turns > 1:
            return "max_turns: an environment of verifiers has one turn here. Remove it."
        if self.library == "verifiers" and (self.test or self.validation or not self.has_rows_of_its_environment):
            key = "test" if self.test else "validation" if self.validation else "train"
            return f"{key}: an environment of verifiers brings its own rows. Remove it, and use `environment_options`."
        if self.has_rows_of_its_environment and self.validation:
            return "validation: the environment makes the task's rows. Use `validation_size`, or give `train` too."
        if self.episodes and not self.has_rows_of_its_environment:
            return "episodes: each row of the task's own data is one episode. Remove it."
        for key in FOR_OWN_ROWS if self.has_rows_of_its_environment else ():
            if getattr(self, key):
                return f"{key}: the environment makes the task's prompts and answers. Remove it."
        return None


class Pipeline(Settings):
    name: Name | None = None
    model: Names
    seeds: Seeds = Field(default=[0])
    budget: Annotated[str, BeforeValidator(_a_time)] | None = None
    """Of one card, or of this machine's CPU. With it, what a run leaves out is tuned."""
    relative_to: Name = "."
    """The folder that the file's paths are relative to, itself relative to the file."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    quantization: Quantization | None = None
    container: Literal["auto", "apptainer", "none"] = "auto"
    container_images: dict[Name, Name] = Field(default_factory=dict)
    fast_path: bool = True
    sampler: Literal["auto", SamplerName] = "auto"
    ray_address: Name | None = None
    evaluate_on: Literal["test", "validation"] = "test"
    margin: float = Field(default=USUAL_MARGIN, ge=0, le=100)
    """In points. Smaller differences between scores do not matter to the user."""
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = Field(default_factory=list)
    price_per_hour: NonNegative | None = None
    proof: Thresholds = Thresholds()
    tasks: dict[Name, Task] = Field(min_length=1)
    runs: dict[Name, AnyRun] = Field(default_factory=dict)

    @property
    def budget_seconds(self) -> float | None:
        return seconds_of(self.budget) if self.budget else None

    @property
    def trainings(self) -> dict[str, Run]:
        return {name: run for name, run in self.runs.items() if isinstance(run, Run)}

    def needs(self, run: str) -> dict[str, str]:
        """Return the runs that `run` builds on, by the key that names each."""
        if not isinstance(table := self.runs[run], Run):
            return {}
        needed = {"start_from": table.start_from} if table.start_from not in (None, BASE) else {}
        if isinstance(teacher := table.named_teacher, str) and teacher in self.runs:
            needed["teacher"] = teacher
        return {key: name for key, name in needed.items() if name}

    def seeds_of(self, run: AnyRun) -> list[int]:
        return (run.seeds if isinstance(run, Run | PromptRun) else None) or self.seeds

    def runs_on(self, task: str) -> list[str]:
        """Return the task's runs, each after those that it builds on."""
        in_order = TopologicalSorter({name: self.needs(name).values() for name in self.runs}).static_order()
        return [name for name in in_order if task in self.tasks_of(name)]

    def tasks_of(self, run: str) -> list[str]:
        """By default these are the tasks that have training data, if any has."""
        return self.runs[run].tasks or [name for name, task in self.tasks.items() if task.trains] or list(self.tasks)
