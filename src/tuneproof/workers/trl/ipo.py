"""IPO, which differs from DPO in its loss alone."""

from torch import Tensor

from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.trl.dpo import TreeDPOTrainer
from tuneproof.workers.trl.training import train


class TreeIPOTrainer(TreeDPOTrainer):
    @staticmethod
    def preference_loss(margins: Tensor, beta: float) -> Tensor:
        """Return the mean of (margin - 1 / (2 beta))^2. trl 1.20's own IPO would average the margin over tokens."""
        return (margins - 1 / (2 * beta)).square().mean()


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    return train(job, progress, TreeIPOTrainer)
