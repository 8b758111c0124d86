"""What a trainer records about itself. These are measurements only: claims.py and each method judge them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tuneproof.data.example import Message
from tuneproof.proof.thresholds import REWARD_TOLERANCE
from tuneproof.settings import Precision
from tuneproof.storage import Frozen, added_later, digest

ADAPTER, START, EVIDENCE, EVENTS, ROLLOUTS = "adapter", "start", "evidence.json", "events.jsonl", "rollouts.txt"

Tally = Annotated[int, Field(ge=0, strict=True)]
Version = Literal["current", "start", "base"]
"""The policy as it is now, the policy that the run started from, or the base model without an adapter."""
Probed = Version | Literal["rounded"]
"""A version, or the current policy with a new draw of rounding errors."""
Leads = dict[Version, float]
"""For each version that differs from the current one, this holds the current one's `lead_over_rival`."""


def prompts_digest(prompts: Iterable[Sequence[int]]) -> str:
    """Return a name for a batch, from the token ids of its prompts in any order."""
    return digest(sorted(map(list, prompts)))[:16]


def is_flat(rewards: Sequence[float], tolerance: float = REWARD_TOLERANCE) -> bool:
    return max(rewards) - min(rewards) <= tolerance


def first_copies(samples: Sequence[Sequence[int]]) -> list[int] | None:
    """Return for each sample the place of the first one with the same tokens, or None if all differ."""
    places: dict[tuple[int, ...], int] = {}
    copies = [places.setdefault(tuple(ids), place) for place, ids in enumerate(samples)]
    return copies if len(places) < len(samples) else None


def net_rewards(rewards: Sequence[float], copies: Sequence[int] | None) -> list[float]:
    """Return each sample's reward as the gradient sees it, which is the mean over the samples identical to it.

    A noisy reward can differ among identical samples. Their advantages then cancel, and only rounding is left.
    """
    if copies is None:
        return list(rewards)
    by_sample: dict[int, list[float]] = {}
    for first, reward in zip(copies, rewards, strict=True):
        by_sample.setdefault(first, []).append(reward)
    return [sum(by_sample[first]) / len(by_sample[first]) for first in copies]


class RewardGroup(Frozen):
    """The samples whose rewards were compared with each other."""

    prompts: Tally
    """The number of distinct prompts among the samples. In a whole group it is 1."""
    rewards: list[float]
    true_rewards: list[float] | None = None
    """In a control, these are the rewards before they were shuffled."""
    tokens: list[Tally]
    """The number of each sample's tokens in the loss."""
    truncated: Tally
    copies: list[Tally] | None = added_later(None)
    """If some samples are identical, this holds their `first_copies`."""
    discarded: bool = added_later(False)
    """With `resample_flat`, another prompt's group took this one's place. `tokens` are those that it would have had."""

    def is_tied(self, tolerance: float = REWARD_TOLERANCE) -> bool:
        """Return whether no sample earned more than a different one."""
        return not self.rewards or is_flat(net_rewards(self.rewards, self.copies), tolerance)

    def is_informative(self, tolerance: float = REWARD_TOLERANCE) -> bool:
        """Return whether rewards differ, and a sample that differs from the mean still has tokens in the loss."""
        if self.is_tied(tolerance):
            return False
        mean = sum(self.rewards) / len(self.rewards)
        pairs = zip(net_rewards(self.rewards, self.copies), self.tokens, strict=True)
        return any(tokens and abs(reward - mean) > REWARD_TOLERANCE / 2 for reward, tokens in pairs)


class Alignment(Frozen):
    """How well a teacher's tokens met the student's. Stop tokens and empty sequences are in no mean."""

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
    """A step is one line of the event log. Fields that a method does not have keep their defaults."""

    format: Literal[1] = 1
    step: Tally
    loss: float
    grad_norm: float
    learning_rate: float
    applied: bool
    """Whether the optimizer really stepped."""
    prompts: str
    """The `prompts_digest` of the rows that were trained on, together with those of any discarded groups."""
    tokens: Tally
    """The number of tokens that carry loss."""
    all_tokens: Tally
    """The number of tokens in every prompt and completion, as if none shared a prefix."""
    stop_tokens: Tally = 0
    groups: list[RewardGroup] = Field(default_factory=list)
    kl: float | None = None
    teacher_gap: float | None = None
    """The mean KL to the teacher, per token."""
    rounding_gap: float | None = added_later(None)
    """The gap that bf16's rounding alone would open, at the first step, if the teacher might be the student."""
    reward_change: float | None = added_later(None)
    """With one sample a prompt, the most that another reply to the same prompt changed its reward, where measured."""
    pairs: Tally = 0
    ties: Tally = 0
    """How many candidates for a preference pair made none."""
    critic: Critic | None = None
    alignment: Alignment | None = None
    sampler_gap: float | None = None
    """The mean gap between the sampler's log-probs and the trainer's, on the steps that measure it."""
    sampler_leads: Leads | None = added_later(None)
    """In half precision, these say how clearly the sampler's log-probs were the current policy's."""
    reference_leads: Leads | None = added_later(None)
    """The same for the KL reference's log-probs, before the first update."""
    components: dict[str, float] = Field(default_factory=dict)
    """If the reward has several parts, this holds the mean of each before its weight."""
    flat_components: tuple[str, ...] = added_later(())
    """The parts of the reward that varied within none of the step's groups."""
    timeouts: Tally = 0
    """How many samples ran out of time when they were executed."""
    samples: list[Sample] = Field(default_factory=list)
    seconds: float
    work_seconds: float | None = added_later(None)
    """The step's core-seconds or card-seconds, without the proof's probes and without saving."""

    @property
    def discarded_groups(self) -> list[RewardGroup]:
        return [group for group in self.groups if group.discarded]

    @property
    def rewards(self) -> list[float]:
        return [reward for group in self.groups for reward in group.rewards]


def dead_components(steps: Sequence[Step]) -> str | None:
    """Return a warning if a part of the reward never varied within a group, and so taught nothing."""
    names = sorted(set.intersection(*(set(step.flat_components) for step in steps))) if steps else []
    if not names:
        return None
    return f"these parts of the reward never varied within a group, and so taught nothing: {', '.join(names)}"


class ModuleChange(Frozen):
    """Frobenius norms of one module's change, from the stage's starting adapter to the saved one."""

    b: float
    product: float
    """The change of the scaled product B·A."""
    beyond_decay: float
    """The part of B's change that no shrinking or rounding explains."""


class Weights(Frozen):
    modules: dict[str, ModuleChange] = Field(default_factory=dict)
    unreadable: str | None = None


class Probe(Frozen):
    """The probe is the log-probs of the last tokens of a few fixed sequences, before and after training."""

    sequences: list[list[int]]
    scored: list[int] | None = added_later(None)
    """How many tokens are scored at the end of each sequence. The first release, which does not say, scored 8."""
    on_tree: bool
    """If set, it was taken on the token tree. So is the reload, as in bf16 the two ways differ noticeably."""
    start: list[float]
    trained: list[float]
    messages: list[Message] = Field(default_factory=list)
    prompt_ids: list[int] = Field(default_factory=list)
    """The trainer rendered `messages` to these ids."""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    thinking: bool | None = None
    """None means that the choice was left to the chat template."""


class Request(Frozen):
    """What the trainer was asked to do."""

    method: str
    steps: Tally
    precision: Precision
    group_size: Tally | None = None
    samples: bool | None = None
    """For a method that may do either, this says whether it trains on the policy's own samples."""
    prompts: list[str] | None = None
    """The `prompts_digest` planned for each step, if the order of the data was planned.

    It takes in one of the step's spare prompts, in their planned order, for each group that the step discarded.
    """


class Evidence(Frozen):
    format: Literal[1] = 1
    request: Request
    trainable_tensors: Tally
    base_before: str
    base_after: str
    """With `base_before`, the checksums of the frozen weights."""
    adapter: str
    """The digest of the saved adapter."""
    weights: Weights
    probe: Probe
    stopped_early: bool
    notes: dict[str, str] = Field(default_factory=dict)
    """How it ran: the fast path or why not, the sampling settings, and rows that were left out."""
    kept_step: Tally | None = added_later(None)
    """With `keep = "best"`, the adapter, `weights` and `probe` are those of this step. The log has all steps."""
    validation_scores: dict[int, float] = added_later({})
    """The scores on the validation split, by step. No claim reads them."""


class Reload(Frozen):
    """The evaluation engine takes the probe again, from the saved files and in a new process."""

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
