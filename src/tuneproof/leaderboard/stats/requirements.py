"""Tells whether a difference meets what `compare --require` asks for."""

import math
from typing import Literal, NamedTuple

from tuneproof.leaderboard.stats.statistics import ALPHA, Difference, SampleSize, round_up

Requirement = Literal["better", "no-worse"]
UNSEEN = -math.log(ALPHA / 2)
"""What is expected this many times in a sample is absent from it one time in forty."""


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
    # However alike the runs are on these items, a loss on a share of UNSEEN / items could have been missed.
    items, room = difference.tasks[0].shape[1], lift.value - bar
    fewest = UNSEEN / room if requirement == "no-worse" and room > 0 else 0
    if lift.low > bar and items > fewest:
        return Ruling("met")
    if lift.high < bar:
        return Ruling("worse")
    needed = difference.sample_to_show(abs(room))
    needed = needed and needed._replace(items=max(needed.items, round_up(fewest + 1)))
    return Ruling("worse" if lift.high < 0 else "cannot tell", False, needed, would_pass=room > 0)
