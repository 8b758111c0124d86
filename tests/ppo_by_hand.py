"""Run in verl's environment: prints verl's PPO losses on numbers that are small enough to work out by hand."""

import json
import math

import torch
from verl.trainer.ppo.core_algos import compute_policy_loss_vanilla, compute_value_loss
from verl.workers.config import ActorConfig

mask = torch.tensor([[1.0, 1.0, 1.0, 0.0]])
ratios, advantages = torch.tensor([[1.5, 0.5, 1.1, 9.0]]), torch.tensor([[1.0, -2.0, 3.0, 9.0]])
config = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True)
policy = compute_policy_loss_vanilla(
    torch.full((1, 4), math.log(0.05)), (ratios * 0.05).log(), advantages, mask, config=config
)
values, old, returns = (torch.tensor([row]) for row in ([1.0, 0.2, -1.0, 9.0], [0.0] * 4, [1.0, 1.0, 1.0, 0.0]))
print(json.dumps([policy[0].item(), compute_value_loss(values, returns, old, mask, 0.5)[0].item()]))
