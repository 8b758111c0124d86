"""Says whether a gate passes, for the gate stage: a run is trained only if some sample earns a reward."""

from collections.abc import Iterable

PASSED = 0
"""The `chosen` of a gate that passes. That of a shut one is None."""


def rewarded_samples(rewards: Iterable[float]) -> int:
    """Count the rewards above 0. One that is no number counts too: it is a fault for the proof to name."""
    return sum(not reward <= 0 for reward in rewards)


def outcome(rewards: Iterable[float]) -> int | None:
    return PASSED if rewarded_samples(rewards) else None
