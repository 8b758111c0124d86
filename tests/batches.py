"""Real trainers, opened up so that a test can hand one batch to their loss."""

import importlib

import torch

from harness import Heard
from tuneproof.tasks.contract import Environment
from tuneproof.workers.rollouts.rewards import Rewards
from tuneproof.workers.trl.session import TrlTraining


def trainer_for(project, run, world=None):
    """With an adapter that is the same each time, and away from both zero and its reference."""
    project.runs["tested"] = run
    job = project.stage("train", "tested")
    training, worker = TrlTraining(job, Heard(), world or Environment()), importlib.import_module(job.worker)
    reward = [lambda episodes, step_info: Rewards([float(len(one.reply) + len(one.ids)) for one in episodes], {}, 0)]
    trainer = worker.build(training, *reward * (run["method"] in ("grpo", "dpo", "ipo")))
    torch.manual_seed(0)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.01 * torch.randn_like(parameter)
    trainer.current_gradient_accumulation_steps = 1
    # The whole update is one batch here, on both paths.
    trainer.args.gradient_accumulation_steps = trainer.args.steps_per_generation = 1
    trainer.model.train()
    return trainer


def sampled_batch(trainer):
    batch = next(iter(trainer.get_train_dataloader()))
    return batch if trainer.method == "sft" else trainer._generate_and_score_completions(batch)


def loss_and_gradient(trainer, batch):
    trainer.model.zero_grad()
    loss = trainer.compute_loss(trainer.model, dict(batch))
    loss.backward()
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in trainable])
