"""GRPO: it samples a group of completions for each prompt, and learns from how their rewards differ."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from tuneproof.methods.spec import Gate, MethodSpec, RewardRun, RewardSettings, Run
from tuneproof.proof.evidence import Request, RewardGroup, Step, dead_components, is_flat
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, judged, reason
from tuneproof.settings import NonNegative, Samples, SeveralSamples
from tuneproof.storage import added_later

ALL_WRONG = "Warm-start from SFT with `start_from`, raise `max_new_tokens`, or use easier prompts."
ALL_RIGHT = "Use harder prompts or a stricter reward, or start from a run that has trained less."
ONLY_NOISE = "Raise `temperature`, so that the samples differ, and check that the reward depends on the completion."


class Grpo(RewardSettings):
    method: Literal["grpo"] = "grpo"
    group_size: SeveralSamples = 8
    loss: Literal["dr_grpo", "grpo", "dapo"] = "dr_grpo"
    kl_coef: NonNegative = 0.0
    """The weight of the KL to the policy that the run started from."""
    mask_truncated: bool = True
    shuffle_rewards: bool = False
    """If set, the run is a control: it trains just as much, on rewards that say nothing about the completion."""
    resample_flat: bool = added_later(False)
    """If set, each group without signal is replaced by one of another prompt, as in DAPO's dynamic sampling."""
    resample_rounds: Annotated[int, Field(ge=1, le=100)] = added_later(3)
    """A step replaces its flat groups at most this many times."""

    @property
    def rows_per_prompt(self) -> int:
        return self.group_size

    @property
    def is_control(self) -> bool:
        return self.shuffle_rewards

    @property
    def masks_truncated(self) -> bool:
        return self.mask_truncated

    @property
    def most_draws(self) -> int:
        return 1 + self.resample_rounds if self.resample_flat else 1


class GrpoRun(Grpo, RewardRun):
    shuffled_control: bool = False
    """If set, the run NAME-shuffled is added, which is this one with `shuffle_rewards`."""
    gate: bool = False
    gate_prompts: Samples = 32

    def control(self) -> Run | None:
        return self.replace(shuffle_rewards=True) if self.shuffled_control else None

    def gate_settings(self) -> Gate | None:
        return Gate(self.gate_prompts, self.group_size, self.temperature) if self.gate else None

    def problem(self, has_images: bool, has_constraint: bool) -> str | None:
        of_the_gate = self.useless_key(["gate_prompts"], without="gate")
        return of_the_gate or self.useless_key(["resample_rounds"], without="resample_flat")


def rewards_varied_within_groups(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    """Discarded groups count like any other, so resampling cannot make a run's share of signal look larger."""
    groups = [group for step in steps for group in step.groups]
    finite = [group for group in groups if group.rewards and all(map(math.isfinite, group.rewards))]
    flat = [group for group in finite if is_flat(group.rewards, thresholds.min_reward_spread)]
    informative = sum(group.is_informative(thresholds.min_reward_spread) for group in finite)
    wrong, right = sum(max(group.rewards) <= 0 for group in flat), sum(min(group.rewards) >= 1 for group in flat)
    needed = thresholds.least_informative(len(groups))
    measured = f"{informative} of {len(groups)} groups informative, {wrong} all-wrong, {right} all-right"
    values = {"groups": len(groups), "informative": informative, "all_wrong": wrong, "all_right": right}
    if discarded := sum(group.discarded for group in groups):
        measured += f"; {discarded} were replaced for lack of signal"
        values["discarded"] = discarded
    if warning := dead_components(steps):
        measured += f"; warning: {warning}"

    def failures() -> Iterator[Reason]:
        if broken := sum(_is_incomplete(group, request) for group in groups):
            yield reason("group_incomplete", f"{broken} groups were not {request.group_size} samples of one prompt")
        varied = len(groups) - len(flat)
        if invalid := len(groups) - len(finite):
            yield reason("reward_not_finite", f"in {invalid} groups a reward was None, NaN, infinite or no number")
        elif not varied:
            yield _all_flat(flat, wrong, right)
        elif all(group.is_tied(thresholds.min_reward_spread) for group in groups):
            message = f"rewards varied in {varied} groups, but only among identical samples"
            yield reason("no_reward_variance", message, ONLY_NOISE)
        elif not informative:
            message = f"rewards varied in {varied} groups, but those samples were cut off and masked"
            yield reason("signal_masked", message)
        elif informative < needed:
            yield reason("too_little_signal", f"{informative} of {len(groups)} groups were informative, under {needed}")

    return judged("signal", measured, failures(), truncated=sum(group.truncated for group in groups), **values)


def _is_incomplete(group: RewardGroup, request: Request) -> bool:
    if request.group_size == 1:  # PPO's group is then the whole batch.
        return len(group.rewards) != group.prompts
    return group.prompts != 1 or len(group.rewards) != request.group_size


def _all_flat(groups: list[RewardGroup], wrong: int, right: int) -> Reason:
    rewards = [reward for group in groups for reward in group.rewards]
    if not rewards:
        return reason("no_reward_variance", "no group was sampled")
    constant = f" (every reward was {rewards[0]:.6g})" if is_flat(rewards) else ""
    for count, kind, remedy in ((wrong, "all-wrong", ALL_WRONG), (right, "all-right", ALL_RIGHT)):
        if count == len(groups):
            check = " Check too that the reward depends on the completion."
            return reason("no_reward_variance", f"all {count} groups were {kind}{constant}", remedy + check)
    return reason("no_reward_variance", f"rewards did not vary within any of {len(groups)} groups{constant}")


# It costs less than sampling and training together, because flat groups are skipped.
SPEC = MethodSpec(
    Grpo, GrpoRun, backends=("trl", "verl"), check_signal=rewards_varied_within_groups, passes_per_token=2
)
