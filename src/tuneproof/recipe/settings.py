"""The settings of each method and of the proof. Every field here can change a result, so each is fingerprinted."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from tuneproof.storage import Frozen

Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


class Settings(Frozen):
    model_config = ConfigDict(allow_inf_nan=False)


class Training(Settings):
    steps: Count = 50
    """Optimizer updates."""
    batch_size: Count = 8
    """Prompts per update."""
    learning_rate: Positive = 3e-4
    schedule: Literal["linear", "constant"] = "linear"
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0

    @property
    def samples(self) -> bool:
        return False

    @property
    def rows_per_prompt(self) -> int:
        """In the batch that a backend is handed."""
        return getattr(self, "group_size", 1)


class Sft(Training):
    method: Literal["sft"] = "sft"
    all_turns: bool = False
    """The assistant turns within a prompt carry loss too."""


class Sampling(Training):
    """A method that trains on the model's own samples."""

    temperature: Positive = 1.0

    @property
    def samples(self) -> bool:
        return True


class Reinforcing(Sampling):
    """A method whose samples are given the task's reward."""

    learning_rate: Positive = 5e-5
    schedule: Literal["linear", "constant"] = "constant"
    patience: Count = 20
    """The run stops if none of its first `patience` steps has signal."""


class Grpo(Reinforcing):
    method: Literal["grpo"] = "grpo"
    group_size: int = Field(default=8, ge=2)
    loss: Literal["dr_grpo", "grpo", "dapo"] = "dr_grpo"
    kl_coef: NonNegative = 0.0
    """Weight of the KL to the run's starting policy."""
    mask_truncated: bool = True
    shuffle_rewards: bool = False
    """Makes the run a control: it trains just as much, on rewards that say nothing about the completion."""


class Ppo(Reinforcing):
    method: Literal["ppo"] = "ppo"
    batch_size: int = Field(default=32, ge=2)
    group_size: Count = 1
    kl_coef: NonNegative = 0.0
    critic_learning_rate: Positive = 1e-3
    gamma: float = Field(default=1.0, gt=0, le=1)
    gae_lambda: float = Field(default=0.95, ge=0, le=1)


class Dpo(Reinforcing):
    method: Literal["dpo", "ipo"] = "dpo"
    beta: Positive = 0.1
    pairs: Literal["data", "rollouts"] = "data"
    rejected: Name = "rejected"
    """The column of the reply that loses to the task's answer."""
    width: int = Field(default=4, ge=2)
    """Siblings at each turn of a rollout."""

    @property
    def samples(self) -> bool:
        return self.pairs == "rollouts"


MAX_IMPORTANCE = 2.0
"""Where another engine samples, a token's loss is weighted by its odds in the trainer over those there, up to this."""


class Opd(Sampling):
    method: Literal["opd"] = "opd"
    estimator: Literal["auto", "full", "sampled"] = "auto"
    """Reverse KL over the whole vocabulary, or estimated from the sampled tokens. "auto" prefers the first."""


METHODS: dict[str, type[Training]] = {"sft": Sft, "grpo": Grpo, "opd": Opd, "dpo": Dpo, "ipo": Dpo, "ppo": Ppo}
Method = Annotated[Sft | Grpo | Opd | Dpo | Ppo, Field(discriminator="method")]


class Lora(Settings):
    rank: Count
    alpha: Positive
    modules: tuple[str, ...] | None
    """None is every linear layer."""


REWARD_TOLERANCE = 1e-6
TEACHER_GAP_TOLERANCE = 1e-6
PROBE_TOLERANCE = 1e-4
LEAST_COVERAGE, COARSEST_GRANULARITY = 0.5, 6.0


class Thresholds(Settings):
    """What the proof demands. Each default is also the loosest value allowed, so the proof cannot be switched off."""

    min_informative_groups: Count = 1
    min_informative_fraction: float = Field(default=0.0, ge=0, le=1)
    min_reward_spread: float = Field(default=REWARD_TOLERANCE, ge=REWARD_TOLERANCE)
    min_teacher_gap: float = Field(default=TEACHER_GAP_TOLERANCE, ge=TEACHER_GAP_TOLERANCE)
    min_alignment_coverage: float = Field(default=LEAST_COVERAGE, ge=LEAST_COVERAGE, le=1)
    max_alignment_granularity: float = Field(default=COARSEST_GRANULARITY, ge=1, le=COARSEST_GRANULARITY)
    min_supervised_tokens: Count = 1
    min_weight_change: NonNegative = 0.0
    min_probe_change: float = Field(default=PROBE_TOLERANCE, ge=PROBE_TOLERANCE)
