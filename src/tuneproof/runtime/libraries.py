"""Says which libraries a stage's process can do without, and whether it can share their import with other stages.

Planning groups stages into jobs by this, and workers/jobs.py runs them accordingly.
"""

import sys

from tuneproof.runtime.backends import BACKENDS
from tuneproof.stages.stage import Stage, TrainStage

OPTIONAL_LIBRARIES = frozenset({"bitsandbytes", "fla", "vllm", "wandb"})
"""trl 1.20, peft 0.22 and transformers 5.27 import these wherever they are installed, which takes seconds."""


def unused_libraries(stage: Stage) -> frozenset[str]:
    """Return the optional libraries that the stage has no use for. vLLM and verl get all that is installed."""
    runtime, unused = stage.runtime, OPTIONAL_LIBRARIES
    if runtime and "vllm" in runtime.software:
        return frozenset()
    if runtime and (runtime.device, runtime.precision) == ("cuda", "bf16"):  # Its kernels would round fp32 to tf32.
        unused -= {"fla"}
    if runtime and runtime.quantization:
        unused -= {"bitsandbytes"}
    if isinstance(stage, TrainStage) and BACKENDS[stage.recipe.backend].runs_on_ray:
        return frozenset()
    if isinstance(stage, TrainStage) and stage.report_to:
        unused -= {"wandb"}
    return unused


def can_share_imports(stage: Stage) -> bool:
    """Return whether the stage can run in a fork of a process that has imported torch and the trainers.

    CUDA and macOS's own libraries do not survive a fork, and the optional libraries start threads.
    """
    return sys.platform == "linux" and not stage.gpus and unused_libraries(stage) == OPTIONAL_LIBRARIES
