"""Tells whether a difference meets what `compare --require` asks for. It goes by the interval that `compare` prints."""

from typing import Literal, NamedTuple

from tuneproof.leaderboard.stats.statistics import Difference, SampleSize

Requirement = Literal["better", "no-worse"]


class Ruling(NamedTuple):
    outcome: Literal["met", "worse", "cannot tell"]
    is_settled: bool = True
    """False if more items could yet meet the requirement. A run that is worse may be so by less than the margin."""
    needed: SampleSize | None = None
    """The evaluation that would likely settle it, if the difference stayed as it is. None if none is practical."""
    would_pass: bool = False
    """That evaluation would settle it in the run's favour."""


def rule(difference: Difference, requirement: Requirement, margin: float) -> Ruling:
    """Return whether the whole interval lies above 0, or for "no-worse" above minus `margin`, a share of 1."""
    bar, lift = 0 if requirement == "better" else -margin, difference.lift()
    if lift.low > bar:
        return Ruling("met")
    if lift.high < bar:
        return Ruling("worse")
    needed = difference.sample_to_show(abs(lift.value - bar))
    return Ruling("worse" if lift.high < 0 else "cannot tell", False, needed, would_pass=lift.value > bar)
