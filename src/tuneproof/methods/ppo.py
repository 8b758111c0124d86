"""PPO, with a critic that is a second adapter on the same frozen model."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from tuneproof.methods.grpo import ONLY_NOISE, rewards_varied_within_groups
from tuneproof.methods.spec import MethodSpec, RewardRun, RewardSettings
from tuneproof.proof.evidence import Request, Step
from tuneproof.proof.stopping import reward_ignored_replies
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, judged, reason
from tuneproof.settings import Name, NonNegative, Positive, Samples, SeveralSamples


class Ppo(RewardSettings):
    method: Literal["ppo"] = "ppo"
    batch_size: SeveralSamples = 32
    group_size: Samples = 1
    kl_coef: NonNegative = 0.0
    critic_learning_rate: Positive = 1e-3
    gamma: float = Field(default=1.0, gt=0, le=1)
    gae_lambda: float = Field(default=0.95, ge=0, le=1)

    @property
    def rows_per_prompt(self) -> int:
        return self.group_size

    @property
    def has_critic(self) -> bool:
        return True


class PpoRun(Ppo, RewardRun):
    backend: Name = "verl"


def rewards_varied_and_the_critic_learnt(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    rewards = rewards_varied_within_groups(request, steps, thresholds)
    last = steps[-1].critic if steps else None
    if last is None or not all(step.critic for step in steps):
        return judged("signal", rewards.measured, [*rewards.reasons, reason("critic_unmoved", "no critic was updated")])

    def failures() -> Iterator[Reason]:
        yield from rewards.reasons
        if reward_ignored_replies(steps):
            message = "rewards differed between prompts, but a second reply to a prompt never changed its reward"
            yield reason("no_reward_variance", message, ONLY_NOISE)
        if broken := [step.step for step in steps if step.critic and not math.isfinite(step.critic.loss)]:
            yield reason("value_loss_not_finite", f"the value loss was not finite at step {broken[0]}")
        elif not last.change > 0:
            yield reason("critic_unmoved", "the value head is what it was at the start")

    batches = rewards.measured.replace("groups", "batches" if request.group_size == 1 else "groups")
    measured = f"{batches}; value loss {last.loss:.3g}, and its head moved by {last.change:.3g}"
    return judged("signal", measured, failures(), **rewards.values, value_loss=last.loss, critic_change=last.change)


SPEC = MethodSpec(
    Ppo, PpoRun, backends=("verl",), check_signal=rewards_varied_and_the_critic_learnt, passes_per_token=8
)
