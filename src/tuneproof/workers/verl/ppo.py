"""PPO, with verl's critic, advantages and losses."""

from collections.abc import Sequence
from typing import Any

from tuneproof.proof.evidence import Critic, Group
from tuneproof.recipe.recipes import TrainRecipe
from tuneproof.recipe.stage import Job
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.rewarding import open_reward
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
        whole = Group(
            prompts=len(groups),
            rewards=[reward for group in groups for reward in group.rewards],
            tokens=[count for group in groups for count in group.tokens],
            truncated=sum(group.truncated for group in groups),
        )
        return measured | {"groups": groups if self.session.group_size > 1 else [whole], "critic": self._critic}


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    with open_reward(job) as score:
        return loop.train(job, progress, lambda config, session: Trainer(config, session, score))
