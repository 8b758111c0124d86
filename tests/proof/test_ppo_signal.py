"""With one sample a prompt, rewards that differ across a batch do not show that a reply can change them."""

import pytest

from tuneproof.methods.ppo import SPEC
from tuneproof.proof.evidence import Critic, Request, RewardGroup, Step
from tuneproof.proof.stopping import should_stop
from tuneproof.proof.thresholds import Thresholds


@pytest.mark.parametrize(
    ("changes", "codes"),
    [([0.0, 0.0], ["no_reward_variance"]), ([0.0, 1.0], []), ([1.0, None], []), ([None, None], [])],
    ids=["never", "late", "at once", "evidence of an earlier release"],
)
def test_a_second_reply_must_have_changed_a_reward(changes, codes):
    batch = RewardGroup(prompts=2, rewards=[0.0, 1.0], tokens=[3, 3], truncated=0)
    fields = {"loss": 0.0, "grad_norm": 1.0, "learning_rate": 1e-3, "applied": True, "prompts": "", "seconds": 1.0}
    fields |= {"tokens": 6, "all_tokens": 20, "groups": [batch], "critic": Critic(loss=0.2, change=0.1)}
    steps = [Step(step=number, reward_change=change, **fields) for number, change in enumerate(changes, start=1)]
    claim = SPEC.check_signal(Request(method="ppo", steps=2, precision="fp32", group_size=1), steps, Thresholds())
    assert [reason.code for reason in claim.reasons] == codes
    assert should_stop(steps, patience=2) == bool(codes)
