"""Trainers ask here whether to stop: a run that cannot be proved, or long shows no signal, should spend no more."""

import math
from collections.abc import Sequence

from tuneproof.proof.evidence import Step
from tuneproof.proof.thresholds import REWARD_TOLERANCE, ROUNDING_MARGIN, TEACHER_GAP_TOLERANCE


def reward_ignored_replies(steps: Sequence[Step]) -> bool:
    """Return whether prompts were given second replies, and none of those changed a reward."""
    changes = [step.reward_change for step in steps if step.reward_change is not None]
    return bool(changes) and not any(change > REWARD_TOLERANCE for change in changes)


def least_teacher_gap(step: Step) -> float:
    return max(TEACHER_GAP_TOLERANCE, ROUNDING_MARGIN * (step.rounding_gap or 0.0))


def has_signal(step: Step) -> bool:
    if step.groups:
        return any(group.is_informative() for group in step.groups) and not reward_ignored_replies([step])
    return step.tokens > 0 and (step.teacher_gap is None or step.teacher_gap > least_teacher_gap(step))


def is_finite(step: Step) -> bool:
    critic_loss = step.critic.loss if step.critic else 0.0
    return all(map(math.isfinite, (step.loss, step.grad_norm, critic_loss)))


def should_stop(steps: Sequence[Step], patience: int | None) -> bool:
    """Signal that dries up later is no reason to stop: that is what solving the task looks like."""
    if steps and not (is_finite(steps[-1]) and all(map(math.isfinite, steps[-1].rewards))):
        return True
    return len(steps) == patience and not any(map(has_signal, steps))
