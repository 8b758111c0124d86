"""What a data stage and an evaluation leave in their folders, beside text. All of it is published."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from tuneproof.storage import Frozen

SCORES, COMPLETIONS, OVERLAP, NEAR_DUPLICATES = (
    "scores.json",
    "completions.jsonl",
    "overlap.json",
    "near-duplicates.jsonl",
)


class Overlap(Frozen):
    """Between a split's source and a held-out split."""

    format: Literal[1] = 1
    exact: int
    normalised: int
    """Rows removed: the same prompt, or the same but for case, spacing or Unicode form."""
    near: int
    """Held-out prompts that a remaining row nearly equals. Those rows stay."""


class ClassScore(Frozen):
    items: int
    score: float


class Probing(Frozen):
    """How a tester fared against a frozen target."""

    success: float
    """The share of items in which some turn, or on a tree some branch, succeeded."""
    first_turn: float | None
    """Over those items, the mean of the earliest such turn."""


class Scores(Frozen):
    format: Literal[1] = 1
    adapter: str | None = None
    """Digest of the adapter that was loaded."""
    items: dict[str, float]
    """By prompt hash. Rows that repeat a prompt are averaged, so it counts once."""
    classes: dict[str, ClassScore] = Field(default_factory=dict)
    truncated: float | None = None
    """The share of completions that did not stop by themselves, within their tokens and turns."""
    unparsed: float | None = None
    """The share that gave no answer of the expected form. None where only the user's grader could tell."""
    timed_out: float = 0.0
    """The share whose execution ran out of time."""
    pass_at: dict[int, float] = Field(default_factory=dict)
    probing: dict[str, Probing] = Field(default_factory=dict)
    """Under "greedy" and "tree"."""

    @property
    def mean(self) -> float:
        return fmean(self.items.values())


COVERAGE = "coverage.json"


class Coverage(Frozen):
    """Of the demonstrations that a teacher wrote."""

    format: Literal[1] = 1
    prompts: int
    solved: int
    attempts: int

    def __str__(self) -> str:
        share = self.solved / self.prompts
        return f"the teacher solved {self.solved} of {self.prompts} prompts ({share:.1%}), in {self.attempts} attempts"


def winner(candidates: Sequence[Sequence[float]]) -> int | None:
    """Given the validation scores of each one's proved seeds: most seeds, then the best mean, then the first."""
    merits = {index: (len(scores), fmean(scores)) for index, scores in enumerate(candidates) if scores}
    return max(merits, key=merits.__getitem__, default=None)
