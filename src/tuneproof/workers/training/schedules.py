"""Names the learning rate's schedules as transformers does, for both backends. docs/curves.md has the formulas."""

from typing import Any

from tuneproof.methods.spec import Schedule, decaying_steps


def scheduler_of(schedule: Schedule, steps: int, warmup_steps: int) -> tuple[str, dict[str, Any]]:
    """Return the scheduler's name, and its own arguments."""
    if schedule == "wsd":
        return "warmup_stable_decay", {"num_decay_steps": decaying_steps(steps, warmup_steps), "decay_type": "linear"}
    return "constant_with_warmup" if schedule == "constant" else schedule, {}
