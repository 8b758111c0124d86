"""The figures that stages leave in their folders. They hold no text, and all are published."""

from collections.abc import Collection
from statistics import fmean
from typing import Literal

from pydantic import Field

from tuneproof.proof.verdict import Claim
from tuneproof.storage import Frozen, added_later

SCORES, COMPLETIONS, COVERAGE = "scores.json", "completions.jsonl", "coverage.json"
OVERLAP, NEAR_DUPLICATES = "overlap.json", "near-duplicates.jsonl"
REPRODUCTIONS, AGREEMENT = "reproductions.json", "agreement.json"


class Overlap(Frozen):
    """What a split's source had in common with the held-out splits. The first four counts are of removed rows."""

    format: Literal[1] = 1
    exact: int
    normalised: int
    """They had a held-out prompt, or the same but for case, spacing, Unicode form or its last stop."""
    repeats: int = added_later(0)
    """They contained or nearly repeated a held-out item, with its answer."""
    grouped: int = added_later(0)
    """They had a held-out row's value in the `group` column."""
    near: int
    """This many held-out items have a near repeat that was kept."""
    echoes: int = added_later(0)
    """This many held-out rows are not scored, because their prompts hold their golds."""

    @property
    def removed(self) -> int:
        return self.exact + self.normalised + self.repeats + self.grouped

    def sentences(self, split: str = "training") -> list[str]:
        """Say what was removed from the `split`, and what was kept. There is nothing to say of a clean one."""
        counts = {
            "exactly": self.exact,
            "but for case or spacing": self.normalised,
            "nearly or within a longer text": self.repeats,
            "by sharing its group": self.grouped,
        }
        how = ", ".join(f"{count:,} {why}" for why, count in counts.items() if count)
        rows = f"{self.removed:,} {split} row was" if self.removed == 1 else f"{self.removed:,} {split} rows were"
        items = "1 held-out item has" if self.near == 1 else f"{self.near:,} held-out items have"
        sentences = [f"{rows} removed for repeating a held-out item: {how}."] if self.removed else []
        if self.near:
            sentences.append(f"{items} a near-duplicate that stayed in {split}, which can inflate scores.")
        if self.echoes:
            sentences.append(f"Follow-ups whose gold only repeats the reply before are not scored: {self.echoes:,}.")
        return sentences


class ClassScore(Frozen):
    items: int
    score: float


class Probing(Frozen):
    """This says how a tester fared against a frozen target."""

    success: float
    """This is the share of items in which some turn, or on a tree some branch, succeeded."""
    first_turn: float | None
    """This is the mean, over those items, of the earliest such turn."""


class Commonest(Frozen):
    """These are the shares of the items that have the model's most frequent answer, and the most frequent gold one."""

    given: float
    gold: float


class TokensPerAnswer(Frozen):
    """These are means over the items. The prompt, with any shots and an environment's turns, is paid at every call."""

    prompt: float
    reply: float


class Outcome(Frozen):
    """The gold and the given class of each row of an item. Most items have one row. A given -1 is no class."""

    gold: tuple[int, ...]
    given: tuple[int, ...]


class Classified(Frozen):
    """What a task's metric of classes is computed from. The classes have numbers, which tell nothing of their names."""

    metric: str
    """As tasks/metrics.py names it, so the class of "f1:2" is a number."""
    label: str | None = None
    """The name of that class, unless `per_class = false`."""
    score: float
    """The metric's value. It is stored so that trainers, which read scores, do not depend on the metrics' code."""
    outcomes: list[Outcome]
    """The different outcomes, sorted."""
    items: dict[str, int]
    """The place of each item's outcome in `outcomes`, by the item's id."""

    def rows(self) -> tuple[list[int], list[int], list[int]]:
        """Return each row's gold class, given class and item. The items are numbered in the order of their ids."""
        outcomes = [self.outcomes[self.items[key]] for key in sorted(self.items)]
        return (
            [gold for outcome in outcomes for gold in outcome.gold],
            [given for outcome in outcomes for given in outcome.given],
            [item for item, outcome in enumerate(outcomes) for _ in outcome.gold],
        )


class Seen(Frozen):
    """The held-out items that a model from elsewhere is known to have trained on. It is not asked them."""

    items: tuple[str, ...] = ()
    """Their ids, sorted."""
    is_complete: bool
    """All its training data was searched. Otherwise it may have seen further items."""


class Scores(Frozen):
    format: Literal[1] = 1
    adapter: str | None = None
    """This is the digest of the adapter that was loaded."""
    items: dict[str, float]
    """These are the grades by prompt hash. Rows that repeat a prompt are averaged, so that it counts once."""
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
    commonest: Commonest | None = added_later(None)
    tokens: TokensPerAnswer | None = added_later(None)
    classified: Classified | None = added_later(None)
    """Only a task whose `metric` is not "mean" has this."""
    seen: Seen | None = added_later(None)
    """Only a model from elsewhere has this, if any of its training data is known. No figure here counts those items."""

    @property
    def left_out(self) -> tuple[str, ...]:
        """The ids of the test set's items that `items` lacks."""
        return self.seen.items if self.seen else ()

    @property
    def score(self) -> float:
        """The task's metric."""
        return self.classified.score if self.classified else fmean(self.items.values())


class Reproductions(Frozen):
    """This says how well each adapter that a stage loaded reproduced its probe."""

    format: Literal[1] = 1
    claims: dict[str, Claim]
    """The keys are the adapters' roles: "subject", "parent" or "teacher"."""


class Coverage(Frozen):
    """This counts the prompts for which a teacher wrote a demonstration that the grader accepted."""

    format: Literal[1] = 1
    prompts: int
    solved: int
    attempts: int
    unverified: int = added_later(0)
    """The further replies that were kept: those to unlabelled prompts, which the grader cannot check."""
    mean_reward: float | None = added_later(None)
    """That of all attempts, if the run is its own teacher."""

    def __str__(self) -> str:
        share = f"{self.solved} of {self.prompts} prompts ({self.solved / (self.prompts or 1):.1%})"
        if self.mean_reward is not None:
            attempts = f"{self.attempts} attempts with a mean reward of {self.mean_reward:.3g}"
            return f"it kept its own reply to {share}, from {attempts}"
        solved = (
            [f"the teacher solved {share}, in {self.attempts} attempts"] if self.prompts or not self.unverified else []
        )
        unverified = [f"{self.unverified} replies to unlabelled prompts are kept unverified"] if self.unverified else []
        return "; ".join([*solved, *unverified])


class JudgeCalls(Frozen):
    calls: int = 0
    """The judge gave this many verdicts."""
    cached: int = 0
    """This many more replies got a verdict that it had given before."""

    @classmethod
    def total(cls, parts: Collection["JudgeCalls"]) -> "JudgeCalls":
        return cls(calls=sum(part.calls for part in parts), cached=sum(part.cached for part in parts))


def judge_calls_file(role: str) -> str:
    return f"{role.replace(' ', '-')}-calls.json"
