"""IPO, which differs from DPO in its loss alone."""

from functools import partial

from torch import Tensor

from tuneproof.workers.trl.dpo import TreeDPOTrainer
from tuneproof.workers.trl.training import train


class TreeIPOTrainer(TreeDPOTrainer):
    @staticmethod
    def preference_loss(margins: Tensor, beta: float) -> Tensor:
        """Return the mean of (margin - 1 / (2 beta))^2. trl 1.20's own IPO would average the margin over tokens."""
        return (margins - 1 / (2 * beta)).square().mean()


run = partial(train, trainer_class=TreeIPOTrainer)
