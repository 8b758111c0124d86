"""Rewards a GRPO step's groups and, with `resample_flat`, replaces those without signal. Both backends call this."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuneproof.proof.evidence import RewardGroup
from tuneproof.tasks.contract import StepInfo
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.rewards import Rewards, WeightedReward
from tuneproof.workers.training.event_log import consecutive, reward_groups
from tuneproof.workers.training.plan import TrainingPlan

Redraw = Callable[..., list[Rollout]]
"""`redraw(indices, draw=1)` returns a rollout for each index of an example. `draw` counts the step's further draws."""


class RewardedBatch(NamedTuple):
    """The first four fields have an entry for each sample that is trained on, one group after another."""

    examples: list[int]
    rollouts: list[Rollout]
    rewards: list[float]
    true_rewards: list[float] | None
    """In a control, these are the rewards before they were shuffled."""
    drawn: Rewards
    """The rewards of all the step's samples, the discarded ones too."""
    discarded_groups: list[RewardGroup]
    discarded_rows: list[TokenRow]


class _Group(NamedTuple):
    example: int
    rollouts: Sequence[Rollout]
    evidence: RewardGroup


def rewarded_batch(
    plan: TrainingPlan, reward: WeightedReward, done: int, examples: list[int], rollouts: list[Rollout], redraw: Redraw
) -> RewardedBatch:
    """Reward the step's `rollouts`. For as many draws as the run allows, a spare prompt takes each flat group's place.

    A draw has only as many prompts as there are flat groups, so no group with signal is ever thrown away. Flat groups
    that are left after the last draw stay in the batch, which so keeps its size and the loss its denominator.
    """
    size, spares = plan.group_size, iter(plan.spares_after(done))
    groups, drawn = _rewarded_groups(plan, reward, done, 0, examples, rollouts)
    discarded: list[_Group] = []
    for draw in range(1, plan.recipe.settings.most_draws):
        flat = [place for place, group in enumerate(groups) if not group.evidence.is_informative()]
        if not flat or not all(map(math.isfinite, drawn.values)):  # A broken reward ends the run after this step.
            break
        examples = [index for _, index in zip(flat, spares, strict=False) for _ in range(size)]
        replacements, rewards = _rewarded_groups(plan, reward, done, draw, examples, redraw(examples, draw=draw))
        drawn = drawn.joined(rewards)
        for place, replacement in zip(flat, replacements, strict=True):
            discarded.append(groups[place])
            groups[place] = replacement
    return RewardedBatch(
        examples=[group.example for group in groups for _ in group.rollouts],
        rollouts=[rollout for group in groups for rollout in group.rollouts],
        rewards=[value for group in groups for value in group.evidence.rewards],
        true_rewards=[value for group in groups for value in group.evidence.true_rewards or ()] or None,
        drawn=drawn,
        discarded_groups=[group.evidence.replace(discarded=True) for group in discarded],
        discarded_rows=[rollout.row for group in discarded for rollout in group.rollouts],
    )


def reward_change(batch: RewardedBatch, second: list[Rollout], reward: WeightedReward, step_info: StepInfo) -> float:
    """Return the most that a `second` rollout's reward differs from that of the batch's, among those that differ.

    `step_info` is the batch's, so a reward that draws random numbers draws the same ones for both.
    """
    again = reward([rollout.episode for rollout in second], step_info).values
    pairs = zip(batch.rollouts, second, batch.rewards, again, strict=True)
    changes = [abs(value - other) for first, later, value, other in pairs if first.row.ids != later.row.ids]
    return max(filter(math.isfinite, changes), default=0.0)


def _rewarded_groups(
    plan: TrainingPlan, reward: WeightedReward, done: int, draw: int, examples: list[int], rollouts: list[Rollout]
) -> tuple[list[_Group], Rewards]:
    """Reward one draw. A control's rewards are shuffled here, so that it keeps the groups that move its weights."""
    size, step_info = plan.group_size, plan.step_info_after(done, draw)
    is_control, masks = plan.recipe.settings.is_control, plan.recipe.settings.masks_truncated
    rewards = reward([rollout.episode for rollout in rollouts], step_info)
    values = rewards.shuffled(size, step_info.seed) if is_control else rewards.values
    members = consecutive(len(rollouts), size)
    rows = [rollout.learning_row(masks) for rollout in rollouts]
    truncated = [rollout.is_truncated for rollout in rollouts]
    evidence = reward_groups(members, rows, values, truncated, rewards.values if is_control else None)
    groups = [
        _Group(examples[places[0]], [rollouts[place] for place in places], group)
        for places, group in zip(members, evidence, strict=True)
    ]
    return groups, rewards
