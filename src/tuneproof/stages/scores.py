"""The figures that data, teach and eval stages leave in their folders. They hold no text, and all are published."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from tuneproof.storage import Frozen

SCORES, COMPLETIONS, COVERAGE = "scores.json", "completions.jsonl", "coverage.json"
OVERLAP, NEAR_DUPLICATES = "overlap.json", "near-duplicates.jsonl"


class Overlap(Frozen):
    """This counts what a split's source has in common with a held-out split."""

    format: Literal[1] = 1
    exact: int
    normalised: int
    """These rows were removed: they had the same prompt, or the same but for case, spacing or Unicode form."""
    near: int
    """This many held-out prompts nearly equal a remaining row. Those rows stay."""


class ClassScore(Frozen):
    items: int
    score: float


class Probing(Frozen):
    """This says how a tester fared against a frozen target."""

    success: float
    """This is the share of items in which some turn, or on a tree some branch, succeeded."""
    first_turn: float | None
    """This is the mean, over those items, of the earliest such turn."""


class Scores(Frozen):
    format: Literal[1] = 1
    adapter: str | None = None
    """This is the digest of the adapter that was loaded."""
    items: dict[str, float]
    """These are the scores by prompt hash. Rows that repeat a prompt are averaged, so that it counts once."""
    classes: dict[str, ClassScore] = Field(default_factory=dict)
    truncated: float | None = None
    """This share of the completions did not stop by themselves, within their tokens and turns."""
    unparsed: float | None = None
    """This share gave no answer of the expected form. It is None where only the user's grader could tell."""
    timed_out: float = 0.0
    """This share ran out of time when it was executed."""
    pass_at: dict[int, float] = Field(default_factory=dict)
    probing: dict[str, Probing] = Field(default_factory=dict)
    """The keys are "greedy" and "tree"."""

    @property
    def mean(self) -> float:
        return fmean(self.items.values())


class Coverage(Frozen):
    """This counts the prompts for which a teacher wrote a demonstration that the grader accepted."""

    format: Literal[1] = 1
    prompts: int
    solved: int
    attempts: int

    def __str__(self) -> str:
        share = self.solved / self.prompts
        return f"the teacher solved {self.solved} of {self.prompts} prompts ({share:.1%}), in {self.attempts} attempts"


def winner(candidates: Sequence[Sequence[float]]) -> int | None:
    """Pick a sweep's winner from its proved seeds' validation scores: most seeds, then best mean, then the first."""
    merits = {index: (len(scores), fmean(scores)) for index, scores in enumerate(candidates) if scores}
    return max(merits, key=merits.__getitem__, default=None)
