"""The shape of leaderboard.json, which board.py fills and render/ draws. Scores and lifts are fractions."""

from typing import Literal

from pydantic import Field

from tuneproof.planning.plan import Role
from tuneproof.records.files import CurvePoint, PublishedRace
from tuneproof.stages.payments import Paid
from tuneproof.stages.scores import Overlap, Probing
from tuneproof.storage import Frozen, added_later
from tuneproof.tasks.judge_trial import Agreement

Interval = tuple[float, float]
SERVED, LOCAL = "a served model", "a local model"
"""What a competitor's own model is called if it is not on the hub."""


class RowWarning(Frozen):
    code: str
    message: str
    """The measurement, and then a remedy."""


class ScoreRow(Frozen):
    task: str
    model: str | None
    """The model that answers, which a prompted run may name for itself."""
    pipeline_model: str | None
    """The pipeline's model that the run is listed under. Its base is what `lift` is measured from.

    An imported run on another base has no lift.
    """
    run: str
    method: str
    role: Role
    """The role "level" marks a baseline that guesses."""
    variant: str | None
    """The values that won its sweep."""
    rank: int | None
    verdict: Literal["proved", "partly proved", "not proved", "not trained"]
    """An imported run is "not proved"."""
    score: float
    measure: str
    """What the score measures, such as "accuracy", "macro-F1" or "chrF"."""
    lift: float | None = None
    lift_interval: Interval | None = None
    lift_p: float | None = None
    lift_significant: bool | None = None
    gained: float | None = None
    lost: float | None = None
    """The numbers of items that score higher or lower than with the base model, averaged over seeds."""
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
    """The device time of one seed's training."""
    total_seconds: float | None
    """The same, with the runs that it starts from or is taught by."""
    peak_memory_mb: int | None
    fingerprint: str
    """The fingerprint of the first seed's training, or for an untrained row, of its evaluation."""
    records: list[str]
    ties_with_rank: int | None = None
    """The highest rank above its own with a run from which it cannot be told apart."""
    setup: str | None = None
    """Where ranked runs differ in their items or grader, this names its own. Each setup has ranks of its own."""
    seed_scores: list[float] = Field(default_factory=list)
    """In the order of `seeds`."""
    warnings: list[RowWarning] = Field(default_factory=list)
    """Why the score deserves a second look. They change no verdict and no rank."""
    lift_caveat: str | None = None
    """The sentence that says that the lift is mostly format, where the base model seldom gave an answer at all."""
    work_seconds: float | None = None
    """The core-seconds or card-seconds of one seed's training steps, with its parents' and teachers'."""
    cost_caveat: str | None = None
    """The sentence that says that its cost lacks a teacher's work, where it does."""
    curve: list[CurvePoint] = Field(default_factory=list)
    """The validation score, averaged over seeds. Here `work_seconds` includes parents and teachers too."""
    kept_steps: list[int] = Field(default_factory=list)
    """With `keep = "best"`, this is the step whose adapter each seed kept."""
    prompt_tokens: float | None = None
    reply_tokens: float | None = None
    """The model reads and writes this many tokens for one answer."""
    date: str | None = None
    """The day in UTC on which its last seed was scored. Records of version 0.3 and earlier have none."""
    training_data: Literal["known", "partly known", "unknown"] | None = added_later(None)
    """For an imported run: how much of what it trained on could be searched for the test items."""
    left_out: int = added_later(0)
    """It trained on so many further items, which count neither in its score nor in any comparison with it."""


class Conclusion(Frozen):
    task: str
    best: list[str]
    """The runs of the first rank: those that could be the best."""
    best_models: list[str | None]
    """Their models, in the same order."""
    text: str
    """Up to five sentences about the run to use, each on a line of its own."""
    notes: list[str] = Field(default_factory=list)
    """What a reader should know besides, such as the runs that are unfinished."""
    outcome: Literal["winner", "tie", "undecided", "uncontested"] = "uncontested"
    """The leader beats every rival; or those that it does not beat are shown to be within the margin of it; or neither
    is shown; or it has no rival."""
    detectable: float | None
    """The lead over its closest rival that the leader would have needed."""
    leader: str | None = None
    """The ranked run or baseline with the highest score."""
    leader_model: str | None = None
    recommended: str | None = None
    """The leader, or a clearly cheaper run that is shown to be within the margin of it. None without a rival.

    It is an imported run instead, if the leader does not beat that on items that it is known not to have seen.
    """
    recommended_model: str | None = None


class Comparison(Frozen):
    task: str
    a: str
    b: str
    a_model: str | None
    b_model: str | None
    difference: float
    """The score of a minus that of b."""
    interval: Interval
    significant: bool


class Transfer(Frozen):
    """A run's score on a task that it was not trained on, and its lift over the base model there."""

    task: str
    trained_on: str
    model: str | None
    run: str
    variant: str | None
    score: float
    measure: str
    lift: float | None = None
    lift_interval: Interval | None = None
    lift_p: float | None = None
    lift_significant: bool | None = None
    seeds: list[int]
    seeds_planned: int
    records: list[str]


class Average(Frozen):
    model: str | None
    run: str
    rank: int | None
    score: float
    lift: float | None = None
    lift_interval: Interval | None = None
    lift_significant: bool | None = None
    ties_with_rank: int | None = None
    setup: str | None = None


class UnscoredRun(Frozen):
    task: str
    model: str | None
    run: str | None
    variant: str | None
    seed: int | None
    trained_on: str | None = added_later(None)
    """If set, what is missing is its score on `task` from that task's `also_test`."""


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
    items: int | None = None
    date: str | None = None
    record: str


class JudgeSummary(Frozen):
    task: str
    model: str
    uses: list[Literal["grader", "reward"]]
    agreement: Agreement
    calls: int
    cached: int
    """The judge gave `calls` verdicts for this leaderboard's runs and its trial. `cached` more were reused."""


class PaidByRun(Paid):
    task: str
    run: str


class LeaderboardData(Frozen):
    """All of leaderboard.json. The other three files are drawn from it."""

    format: Literal[1] = 1
    written_by: str
    split: str
    margin: float = 0.02
    conclusions: list[Conclusion]
    rows: list[ScoreRow]
    comparisons: list[Comparison]
    transfer: list[Transfer]
    weights: dict[str, float]
    averages: list[Average]
    sweeps: list[SweepCandidate]
    races: list[PublishedRace] = added_later([])
    overlap: dict[str, Overlap]
    """By task, the overlap between its training data and the held-out splits."""
    judges: list[JudgeSummary] = added_later([])
    paid: list[PaidByRun] = added_later([])
    rejected: list[RejectedRun]
    blocked: list[UnscoredRun]
    """Not trained, because a run that they build on was rejected."""
    skipped: list[UnscoredRun] = Field(default_factory=list, exclude_if=lambda runs: not runs)
    """Not trained, because a gate found no reward."""
    unfinished: list[UnscoredRun]
    superseded: list[SupersededRecord]
    """The records of recipes that the pipeline no longer has."""
