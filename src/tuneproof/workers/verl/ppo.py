"""PPO, with verl's critic, advantages and losses."""

from collections.abc import Sequence
from typing import Any

from tuneproof.proof.evidence import Critic, RewardGroup
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.rewards import open_reward
from tuneproof.workers.verl import grpo, loop
from tuneproof.workers.verl.cluster import ask
from tuneproof.workers.verl.episodes import Held


class Trainer(grpo.Trainer):
    def _update_critic(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._update_critic(batch, metrics)
        change = ask(self.critic_wg, "head_change", engine="value_model")[0]
        self._critic = Critic(loss=float(metrics["critic/vf_loss"]), change=change)
        return batch

    def measure(self, held: Sequence[Held]) -> dict[str, Any]:
        """With one sample for each prompt, only the whole batch's rewards can be compared."""
        measured = super().measure(held)
        groups = measured["groups"]
        whole = RewardGroup(
            prompts=len(groups),
            rewards=[reward for group in groups for reward in group.rewards],
            tokens=[count for group in groups for count in group.tokens],
            truncated=sum(group.truncated for group in groups),
        )
        return measured | {"groups": groups if self.training.group_size > 1 else [whole], "critic": self._critic}


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    with open_reward(job) as score:
        return loop.train(job, progress, lambda config, training: Trainer(config, training, score))
