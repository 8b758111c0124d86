"""Real trainers, opened up so that a test can hand one batch to their loss."""

import torch

from harness import Heard
from tuneproof.tasks.contract import Environment
from tuneproof.workers.rollouts.rewards import Rewards
from tuneproof.workers.trl.dpo import TreeDPOTrainer
from tuneproof.workers.trl.grpo import TreeGRPOTrainer
from tuneproof.workers.trl.ipo import TreeIPOTrainer
from tuneproof.workers.trl.opd import TreeDistillationTrainer
from tuneproof.workers.trl.sft import TreeSFTTrainer
from tuneproof.workers.trl.training import TrlTraining

TRAINERS = {
    "sft": TreeSFTTrainer,
    "grpo": TreeGRPOTrainer,
    "opd": TreeDistillationTrainer,
    "dpo": TreeDPOTrainer,
    "ipo": TreeIPOTrainer,
}


def length_reward(episodes, step_info):
    return Rewards([float(len(episode.reply) + len(episode.ids)) for episode in episodes], {}, 0)


def trainer_for(project, run, environment=None, trainer_class=None):
    """Return a trainer whose adapter is the same each time, and away from both zero and its reference."""
    project.runs["tested"] = run
    training = TrlTraining(project.stage("train", "tested"), Heard(), environment or Environment(), length_reward)
    trainer = (trainer_class or TRAINERS[run["method"]])(training)
    torch.manual_seed(0)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.01 * torch.randn_like(parameter)
    return taking_one_batch(trainer)


def taking_one_batch(trainer):
    """Put a trainer into the state of a step whose whole update is one batch."""
    trainer.current_gradient_accumulation_steps = 1
    trainer.args.gradient_accumulation_steps = trainer.args.steps_per_generation = 1
    trainer.model.train()
    return trainer


def sampled_batch(trainer):
    batch = next(iter(trainer.get_train_dataloader()))
    return batch if isinstance(trainer, TreeSFTTrainer) else trainer._generate_and_score_completions(batch)


def loss_and_gradient(trainer, batch):
    trainer.model.zero_grad()
    loss = trainer.compute_loss(trainer.model, dict(batch))
    loss.backward()
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in trainable])
