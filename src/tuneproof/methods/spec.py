"""What a method's module declares, and the base classes that it declares it with. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field

from tuneproof.data.example import Example
from tuneproof.data.sources import Source
from tuneproof.data.survey import Survey
from tuneproof.proof.verdict import SignalCheck
from tuneproof.settings import (
    Count,
    LoraRank,
    Name,
    Names,
    NonNegative,
    Parallelism,
    Positive,
    Samples,
    Seeds,
    Settings,
    Steps,
    as_list,
)
from tuneproof.storage import added_later
from tuneproof.tasks.other_models import RewardNames, Served, is_chat_model, is_completions_server

MAX_IMPORTANCE = 2.0
"""Where another engine samples, a token's loss is weighted by its importance ratio, which is clipped at this."""

MOST_MIXED = 100
Schedule = Literal["linear", "constant", "cosine", "wsd"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)


def decaying_steps(steps: int, warmup_steps: int) -> int:
    """Return over how many last steps "wsd" lets the rate fall: half of those after the warm-up."""
    return (steps - warmup_steps + 1) // 2


class TrainingSettings(Settings):
    """The settings that every method has. Each field can change a result, so all of them are fingerprinted."""

    method: str
    steps: Steps = 50
    """The number of optimizer updates."""
    batch_size: Samples = 8
    """The number of prompts of one update."""
    learning_rate: Positive = 3e-4
    schedule: Schedule = "linear"
    warmup_steps: Annotated[int, Field(ge=0)] = added_later(0)
    """The learning rate rises from 0 over this many steps, as in transformers. The schedule has the other steps."""
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0

    @property
    def samples(self) -> bool:
        """Whether a run with these settings trains on the model's own samples."""
        return False

    @property
    def rows_per_prompt(self) -> int:
        """How often each prompt stands in the batch that a backend is handed."""
        return 1

    @property
    def siblings_per_turn(self) -> int:
        """How many ways a rollout branches at each turn."""
        return 1

    @property
    def most_draws(self) -> int:
        """How many batches of prompts a step may sample, to make up the one that it trains on."""
        return 1

    @property
    def teaches_all_turns(self) -> bool:
        """Whether the assistant turns within a written example's prompt carry loss too."""
        return False

    def written_replies(self, example: Example) -> tuple[str, str] | None:
        """Return the chosen reply and the rejected one, if the run trains on written pairs."""
        return None

    @property
    def has_critic(self) -> bool:
        return False

    @property
    def is_control(self) -> bool:
        return False

    @property
    def masks_truncated(self) -> bool:
        return False

    @property
    def steps_to_show_signal(self) -> int:
        """The run stops if none of its first so many steps has signal."""
        return 1

    def schedule_problem(self) -> str | None:
        """Return "key: what is wrong. The remedy." if the warm-up never ends. Ask once `steps` is settled."""
        if self.warmup_steps >= self.steps:
            return (
                f"warmup_steps: {self.warmup_steps} leaves none of the run's {self.steps} steps at the full "
                "learning rate. Lower it, or train for longer."
            )
        return None

    def check_data(self, survey: Survey) -> None:
        """Raise an InputError if the method cannot train on the split that `survey` describes."""

    def teacher_problem(self, backend: str, has_same_tokens: bool, reads_for_itself: bool) -> str | None:
        """Return "key: what is wrong. The remedy." if these settings do not suit the teacher's tokenizer.

        A teacher that is served or prompted `reads_for_itself`: it is not given the student's ids.
        """
        return None


class SamplingSettings(TrainingSettings):
    """The settings of a method that trains on the model's own samples."""

    temperature: Positive = 1.0

    @property
    def samples(self) -> bool:
        return True


class RewardSettings(SamplingSettings):
    """The settings of a method whose samples are given the task's reward."""

    learning_rate: Positive = 5e-5
    schedule: Schedule = "constant"
    patience: Count = 20
    """The run stops if none of its first `patience` steps has signal."""

    @property
    def steps_to_show_signal(self) -> int:
        return self.patience


class Gate(NamedTuple):
    prompts: int
    group_size: int
    temperature: float


class Demonstrations(NamedTuple):
    attempts: int
    temperature: float
    own_rounds: int = 0
    """If the run teaches itself, it samples and trains so many times."""


class Run(TrainingSettings):
    """A run's table in the pipeline file: a method's settings, and keys that planning resolves before it hashes them.

    A method's table lists its settings first, as in `class SftRun(Sft, Run)`, so that their defaults win. The
    methods below are planning's questions to a run, and each default answer is "nothing special".
    """

    tasks: Names | None = None
    seeds: Seeds | None = None
    """They stand in for the pipeline's."""
    start_from: Name | None = None
    backend: Name = "trl"
    gpus: Parallelism | None = None
    """The number of GPUs of all nodes, a teacher's included. None is as few as will do."""
    nodes: Parallelism = 1
    sequence_parallel: Parallelism = 1
    fast_path: bool | None = None
    save_every: Count = 20
    train: Annotated[list[Source], BeforeValidator(as_list), Field(min_length=1, max_length=MOST_MIXED)] | None = None
    """Sources that are mixed, and stand in for the task's. So does `limit`."""
    limit: Count | None = None
    epochs: Positive | None = None
    """Planning turns this into `steps`."""
    evaluate_every: Steps | None = None
    """The adapter is scored on the validation split after every so many steps, and after the last."""
    keep: Literal["last", "best"] = "last"
    lora_rank: LoraRank | None = None
    lora_alpha: Positive | None = None
    lora_modules: Names | None = None

    @property
    def named_teacher(self) -> str | Served | None:
        return None

    @property
    def scores_its_teacher(self) -> bool:
        return False

    @property
    def learns_from_teacher_log_probs(self) -> bool:
        """Whether the teacher takes part in the training itself, and does not just write its data."""
        return bool(self.named_teacher and not self.demonstration_settings())

    def taught_by(self, teacher: str | Served) -> Self:
        """Return the run with another `named_teacher`."""
        return self.replace(teacher=teacher)

    def control(self) -> "Run | None":
        """Return the control run to add beside this one, if it asks for one."""
        return None

    def gate_settings(self) -> Gate | None:
        """Return the gate that must pass before this run trains, if it has one."""
        return None

    def demonstration_settings(self) -> Demonstrations | None:
        """Return how a teacher writes this run's data, if one does."""
        return None

    def problem(self, has_images: bool, has_constraint: bool) -> str | None:
        """Return "key: what is wrong. The remedy." if keys contradict each other or the task."""
        if is_chat_model(self.named_teacher) and self.learns_from_teacher_log_probs:
            return (
                "teacher: a chat model gives no log-probs of the student's replies. Learn from its own with "
                '`method = "sft"`, or serve it with `api = "completions"`.'
            )
        if is_completions_server(self.named_teacher) and has_images:
            return "teacher: a completions server takes no images. Name a local teacher."
        return None

    def prompted_teacher_problem(self, has_prefill: bool) -> str | None:
        """Return "key: what is wrong. The remedy." if a prompted run cannot be this run's teacher."""
        return None

    def useless_key(self, keys: Sequence[str], without: str) -> str | None:
        """Return the problem with the first of `keys` that the user set although the key `without` is off."""
        if not getattr(self, without) and (given := self.model_fields_set & set(keys)):
            return f"{min(given)}: it does nothing without `{without}`. Set that, or remove this key."
        return None


class RewardRun(Run):
    """The table of a run that may name a reward in the place of the task's."""

    reward: RewardNames | None = None


class Option(NamedTuple):
    """A use of a method that only some of its backends have. Planning refuses it on the others."""

    title: str
    key: str
    is_used: Callable[[Any], bool]
    backends: tuple[str, ...]
    remedy: str


class MethodSpec(NamedTuple):
    """All that tuneproof knows of a method, apart from its trainers in `workers/BACKEND/NAME.py`.

    Each method's module in this folder is named after it, and defines one as `SPEC`. A key on the settings class is
    fingerprinted and can be swept; one on the run's table is for planning only. This is all of methods/lopsided.py:

        class Lopsided(grpo.Grpo):
            method: Literal["lopsided"] = "lopsided"
            negative_weight: NonNegative = 0.5

        class LopsidedRun(Lopsided, grpo.GrpoRun): ...

        SPEC = grpo.SPEC._replace(settings=Lopsided, run_table=LopsidedRun, backends=("trl",))
    """

    settings: type[TrainingSettings]
    run_table: type[Run]
    backends: tuple[str, ...]
    check_signal: SignalCheck
    """The proof's first claim: there was something to learn, and it reached the loss."""
    passes_per_token: float
    """`plan` estimates time from this cost, in forward passes. Sampling a token is 1, and training on it 2.5."""
    options: tuple[Option, ...] = ()

    @property
    def name(self) -> str:
        return self.settings.model_fields["method"].default

    @property
    def can_sample(self) -> bool:
        return issubclass(self.settings, SamplingSettings)
