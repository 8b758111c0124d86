"""The learning rates that a race can try: ..., 1e-4, 3e-4, 1e-3, 3e-3, ... It starts at a prior for the model."""

import math

USUAL_WIDTH, USUAL_ALPHA = 2000, 32
LIFT = 5 / 3
"""At the usual width and alpha, the prior is this many times a method's default rate: 5e-4 for SFT."""
LOWEST, HIGHEST = -16, -2
"""The places of 1e-8 and 0.1."""


def place_of(rate: float) -> int:
    """Return the place of the nearest rate. Each is about three times the one before."""
    return round(2 * math.log10(rate))


def rate_at(place: int) -> float:
    power, is_odd = divmod(place, 2)
    return float(f"{3 if is_odd else 1}e{power}")


def prior_rate(default: float, width: int | None, alpha: float) -> float:
    """Narrower models take higher rates, and LoRA's update grows with its alpha. `width` is the hidden size."""
    rate = LIFT * default * math.sqrt(USUAL_WIDTH / (width or USUAL_WIDTH)) * USUAL_ALPHA / alpha
    return rate_at(min(max(place_of(rate), LOWEST), HIGHEST))


def neighbours(rate: float) -> list[float]:
    """Return the next higher rate, and then the next lower one."""
    return [rate_at(place) for place in (place_of(rate) + 1, place_of(rate) - 1) if LOWEST <= place <= HIGHEST]
