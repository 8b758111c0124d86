"""This module defines the shape of leaderboard.json. Scores and lifts are fractions."""

from typing import Literal

from pydantic import Field

from tuneproof.planning.plan import Role
from tuneproof.stages.scores import Overlap, Probing
from tuneproof.storage import Frozen

Interval = tuple[float, float]


class ScoreRow(Frozen):
    task: str
    model: str | None
    run: str
    method: str
    role: Role
    """The role "level" marks a baseline that guesses."""
    variant: str | None
    """These are the values that won its sweep."""
    rank: int | None
    verdict: Literal["proved", "partly proved", "not trained"]
    score: float
    lift: float | None = None
    lift_interval: Interval | None = None
    lift_p: float | None = None
    lift_significant: bool | None = None
    gained: float | None = None
    lost: float | None = None
    """These count the items that score higher or lower than with the base model, averaged over seeds."""
    parent: str | None
    parent_lift: float | None = None
    parent_lift_interval: Interval | None = None
    parent_lift_p: float | None = None
    parent_lift_significant: bool | None = None
    items: int
    seeds: list[int]
    seeds_planned: int
    seeds_rejected: int
    truncated: float | None
    unparsed: float | None
    pass_at: dict[int, float]
    probing: dict[str, Probing] = Field(default_factory=dict, exclude_if=lambda kinds: not kinds)
    classes: dict[str, float]
    tokens: float | None
    seconds: float | None
    """This is the device time of one seed's training."""
    total_seconds: float | None
    """This adds the runs that it starts from or is taught by."""
    peak_memory_mb: int | None
    fingerprint: str
    """This is the fingerprint of the first seed's training, or for an untrained row, of its evaluation."""
    records: list[str]


class Average(Frozen):
    model: str | None
    run: str
    rank: int | None
    score: float
    lift: float | None = None
    lift_interval: Interval | None = None
    lift_significant: bool | None = None


class UnscoredRun(Frozen):
    task: str
    model: str | None
    run: str | None
    variant: str | None
    seed: int | None


class RejectedRun(UnscoredRun):
    codes: list[str]
    reasons: list[str]
    record: str | None


class SweepCandidate(Frozen):
    task: str
    model: str | None
    run: str
    variant: str | None
    validation_score: float
    seeds: list[int]
    chosen: bool


class SupersededRecord(UnscoredRun):
    split: str | None
    score: float | None
    record: str


class LeaderboardData(Frozen):
    """This is all of leaderboard.json. The other three files are drawn from it."""

    format: Literal[1] = 1
    written_by: str
    split: str
    rows: list[ScoreRow]
    weights: dict[str, float]
    averages: list[Average]
    sweeps: list[SweepCandidate]
    overlap: dict[str, Overlap]
    """This counts, by task, the overlap between its training data and its test split."""
    rejected: list[RejectedRun]
    blocked: list[UnscoredRun]
    """These were not trained, because a run that they build on was rejected."""
    skipped: list[UnscoredRun] = Field(default_factory=list, exclude_if=lambda runs: not runs)
    """These were not trained, because a gate found no reward."""
    unfinished: list[UnscoredRun]
    superseded: list[SupersededRecord]
    """These are the records of recipes that the pipeline no longer has."""
