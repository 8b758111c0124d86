"""Says whether a gate opens, for the gate stage: a run is trained only if some sample earns a reward."""

from collections.abc import Iterable

OPEN = 0
"""An open gate's `chosen`. That of a shut one is None."""


def rewarded_samples(rewards: Iterable[float]) -> int:
    """Count the rewards above 0. One that is no number counts too: it is a fault for the proof to name."""
    return sum(not reward <= 0 for reward in rewards)


def outcome(rewards: Iterable[float]) -> int | None:
    return OPEN if rewarded_samples(rewards) else None
