"""What the proof demands of a run. The `[proof]` table of a pipeline file can only make it stricter."""

import math

from pydantic import Field

from tuneproof.settings import Count, NonNegative, Settings

REWARD_TOLERANCE = 1e-6
TEACHER_GAP_TOLERANCE = 1e-6
ROUNDING_MARGIN = 4
"""A teacher's gap must be this many times rounding's. Both are squares, so its log-probs are twice as far off."""
PROBE_TOLERANCE = 1e-4
LEAST_COVERAGE, COARSEST_GRANULARITY = 0.5, 6.0


class Thresholds(Settings):
    """Each default is also the loosest value allowed, so the proof cannot be switched off."""

    min_informative_groups: Count = 1
    min_informative_fraction: float = Field(default=0.0, ge=0, le=1)
    min_reward_spread: float = Field(default=REWARD_TOLERANCE, ge=REWARD_TOLERANCE)
    min_teacher_gap: float = Field(default=TEACHER_GAP_TOLERANCE, ge=TEACHER_GAP_TOLERANCE)
    min_alignment_coverage: float = Field(default=LEAST_COVERAGE, ge=LEAST_COVERAGE, le=1)
    max_alignment_granularity: float = Field(default=COARSEST_GRANULARITY, ge=1, le=COARSEST_GRANULARITY)
    min_supervised_tokens: Count = 1
    min_weight_change: NonNegative = 0.0
    min_probe_change: float = Field(default=PROBE_TOLERANCE, ge=PROBE_TOLERANCE)

    def least_informative(self, candidates: int) -> int:
        """Return how many of this many groups or pairs must carry signal."""
        return max(self.min_informative_groups, math.ceil(self.min_informative_fraction * candidates - 1e-9))
