"""What a trainer records about itself. Measurements only: judging them is the job of `claims`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tuneproof.data.example import Message
from tuneproof.proof.thresholds import REWARD_TOLERANCE
from tuneproof.settings import Precision
from tuneproof.storage import Frozen, digest

ADAPTER, START, EVIDENCE, EVENTS, ROLLOUTS = "adapter", "start", "evidence.json", "events.jsonl", "rollouts.txt"

Tally = Annotated[int, Field(ge=0, strict=True)]


def prompts_digest(prompts: Iterable[Sequence[int]]) -> str:
    """Names a batch by the token ids of its prompts, in any order."""
    return digest(sorted(map(list, prompts)))[:16]


def is_flat(rewards: Sequence[float], tolerance: float = REWARD_TOLERANCE) -> bool:
    return max(rewards) - min(rewards) <= tolerance


class RewardGroup(Frozen):
    """The samples whose rewards GRPO compared with each other."""

    prompts: Tally
    """Distinct prompts among them."""
    rewards: list[float]
    true_rewards: list[float] | None = None
    """In a control, the rewards before they were shuffled."""
    tokens: list[Tally]
    """Each sample's tokens in the loss."""
    truncated: Tally

    def is_informative(self, tolerance: float = REWARD_TOLERANCE) -> bool:
        """Rewards differ, and a sample that differs from the mean still has tokens in the loss."""
        if not self.rewards or is_flat(self.rewards, tolerance):
            return False
        mean = sum(self.rewards) / len(self.rewards)
        pairs = zip(self.rewards, self.tokens, strict=True)
        return any(tokens and abs(reward - mean) > REWARD_TOLERANCE / 2 for reward, tokens in pairs)


class Alignment(Frozen):
    """How well a teacher's tokens met the student's. Stop tokens and empty sequences count in none of the means."""

    sequences: Tally = 0
    empty_sequences: Tally = 0
    tokens: Tally = 0
    grouped_tokens: Tally = 0
    groups: Tally = 0
    forced_groups: Tally = 0
    truncated: Tally = 0
    teacher_tokens: Tally = 0
    difference: float = 0.0
    """The student's log-probs less the teacher's, summed over the groups."""

    @classmethod
    def total(cls, parts: Sequence["Alignment"]) -> "Alignment":
        return cls(**{name: sum(getattr(part, name) for part in parts) for name in cls.model_fields})

    @property
    def coverage(self) -> float | None:
        return self.grouped_tokens / self.tokens if self.tokens else None

    @property
    def granularity(self) -> float | None:
        return self.grouped_tokens / self.groups if self.groups else None


class Critic(Frozen):
    loss: float
    change: float
    """The norm of the value head's change since the run began."""


class Sample(Frozen):
    prompt: str
    completion: str
    reward: float | None = None


class Step(Frozen):
    """One line of the event log. Fields that a method does not have keep their defaults."""

    format: Literal[1] = 1
    step: Tally
    loss: float
    grad_norm: float
    learning_rate: float
    applied: bool
    """The optimizer really stepped."""
    prompts: str
    tokens: Tally
    """Tokens that carry loss."""
    all_tokens: Tally
    """Of every prompt and completion, as if none shared a prefix."""
    stop_tokens: Tally = 0
    groups: list[RewardGroup] = Field(default_factory=list)
    kl: float | None = None
    teacher_gap: float | None = None
    """Mean KL to the teacher, per token."""
    pairs: Tally = 0
    ties: Tally = 0
    """Candidates for a preference pair that made none."""
    critic: Critic | None = None
    alignment: Alignment | None = None
    sampler_gap: float | None = None
    """Mean difference between the sampler's log-probs and the trainer's, on the steps that measure it."""
    components: dict[str, float] = Field(default_factory=dict)
    """The mean of each part of a reward that has several, before its weight."""
    timeouts: Tally = 0
    """Samples whose execution ran out of time."""
    samples: list[Sample] = Field(default_factory=list)
    seconds: float

    @property
    def rewards(self) -> list[float]:
        return [reward for group in self.groups for reward in group.rewards]


class ModuleChange(Frozen):
    """Frobenius norms, from the stage's starting adapter to the saved one."""

    b: float
    product: float
    """Of the scaled product B·A."""
    beyond_decay: float
    """The part of B's change that no shrinking or rounding explains."""


class Weights(Frozen):
    modules: dict[str, ModuleChange] = Field(default_factory=dict)
    unreadable: str | None = None


class Probe(Frozen):
    """Log-probs of the ends of a few fixed sequences."""

    sequences: list[list[int]]
    on_tree: bool
    """The reload takes it the same way: in half precision the two ways differ by more than a short run does."""
    start: list[float]
    trained: list[float]
    messages: list[Message] = Field(default_factory=list)
    prompt_ids: list[int] = Field(default_factory=list)
    """How the trainer rendered `messages`."""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    thinking: bool | None = None
    """None left the choice to the chat template."""


class Request(Frozen):
    """What the trainer was asked to do."""

    method: str
    steps: Tally
    precision: Precision
    group_size: Tally | None = None
    samples: bool | None = None
    """For a method that may do either, whether it trains on the policy's own samples."""
    prompts: list[str] | None = None
    """The `prompts_digest` planned for each step, where the order of the data was planned."""


class Evidence(Frozen):
    format: Literal[1] = 1
    request: Request
    trainable_tensors: Tally
    base_before: str
    base_after: str
    """Checksums of the frozen weights."""
    adapter: str
    """Digest of the saved adapter."""
    weights: Weights
    probe: Probe
    stopped_early: bool
    notes: dict[str, str] = Field(default_factory=dict)
    """How it ran: the fast path or why not, the sampling settings, rows left out."""


class Reload(Frozen):
    """The probe again, by the evaluation engine, from the saved files, in a new process."""

    format: Literal[1] = 1
    adapter: str
    start: list[float] = Field(default_factory=list)
    trained: list[float] = Field(default_factory=list)
    prompt_ids: list[int] = Field(default_factory=list)
    error: str | None = None


def reload_path(folder: Path, engine: str) -> Path:
    """Each evaluation engine takes the probe once, and its result stays beside the adapter."""
    return folder / f"reload-{engine[:16]}.json"


def read_steps(folder: Path) -> list[Step]:
    return [Step.model_validate_json(line) for line in (folder / EVENTS).read_bytes().splitlines()]
