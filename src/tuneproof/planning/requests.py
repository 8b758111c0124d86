"""Works out the memory and the time that a job asks a cluster for, for jobs.py.

No estimate has been compared with a card, so both leave a wide margin. A profile's `set-resources` overrules them.
"""

import math
from collections.abc import Sequence

from tuneproof.planning.estimates import Estimator
from tuneproof.runtime.backends import BACKENDS
from tuneproof.stages.stage import AnyStage, ScoringStage, TrainStage

WITHOUT_A_MODEL_MB = 8_000
FOR_EACH_CARD_MB = 16_000
"""For CUDA's libraries, vLLM's compilers and the data. Ray's own processes get as much again."""
UNKNOWN_WEIGHTS_MB = 16_000
START_MINUTES, OPEN_ENDED_MINUTES = 30, 120
TIME_MARGIN, CPU_MEMORY_MARGIN = 3, 1.5


def memory_mb(stage: AnyStage, estimator: Estimator) -> int:
    """Return the host's memory. The weights pass through it once, and each card's vLLM parks its copy there."""
    is_on_ray = isinstance(stage, TrainStage) and BACKENDS[stage.recipe.backend].runs_on_ray
    for_ray = FOR_EACH_CARD_MB * is_on_ray
    if not stage.loads_a_model or (isinstance(stage, TrainStage) and stage.ray_address):
        return WITHOUT_A_MODEL_MB + for_ray
    weights = estimator.weight_bytes(stage)
    weights_mb = UNKNOWN_WEIGHTS_MB if weights is None else weights // 10**6
    if stage.gpus:
        return for_ray + weights_mb + stage.gpus * (FOR_EACH_CARD_MB + weights_mb)
    estimate = estimator.estimate(stage)
    peak_mb = (estimate and estimate.memory_mb) or 2 * weights_mb
    ranks = stage.recipe.layout.ranks if isinstance(stage, TrainStage) else 1
    return WITHOUT_A_MODEL_MB + for_ray + round(CPU_MEMORY_MARGIN * ranks * peak_mb)


def minutes(stages: Sequence[AnyStage], estimator: Estimator) -> int:
    """Return the time of a job's first attempt. Each further one gets twice that of the one before."""
    seconds = [estimate.seconds for estimate in map(estimator.estimate, stages) if estimate]
    is_open_ended = None in seconds or any(map(depends_on_others, stages))
    work = math.ceil(TIME_MARGIN * sum(filter(None, seconds)) / 60)
    return work + (OPEN_ENDED_MINUTES if is_open_ended else START_MINUTES)


def depends_on_others(stage: AnyStage) -> bool:
    """Users' code, servers and judges may take any time."""
    return isinstance(stage, ScoringStage) and bool(stage.code or stage.judges or stage.servers())
