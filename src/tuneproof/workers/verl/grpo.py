"""GRPO, with verl's loss."""

from collections.abc import Sequence
from typing import Any

import torch

from tuneproof.methods.grpo import Grpo
from tuneproof.methods.ppo import Ppo
from tuneproof.proof.evidence import RewardGroup
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.rewards import WeightedReward, open_reward
from tuneproof.workers.training.event_log import sample_of
from tuneproof.workers.verl import loop
from tuneproof.workers.verl.episodes import Held, fields_of
from tuneproof.workers.verl.session import VerlTraining


class Trainer(loop.Trainer):
    def __init__(self, config: Any, training: VerlTraining, score: WeightedReward) -> None:
        super().__init__(config, training)
        assert isinstance(training.recipe.settings, Grpo | Ppo)
        self._score, self._settings = score, training.recipe.settings
        self._shuffles, self._masks = (
            getattr(self._settings, key, False) for key in ("shuffle_rewards", "mask_truncated")
        )
        self.watched = ("ref_log_prob",) * bool(self._settings.kl_coef)

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
        settings, step_info = self._settings, self.training.step_info_after(self.global_steps - 1)
        self._true = self._score([rollout.episode for rollout in rollouts], step_info)
        self._given = self._true.shuffled(settings.group_size, step_info.seed) if self._shuffles else self._true.values
        return [
            fields_of(rollout, reward, self._masks and rollout.episode.ending == "truncated")
            for rollout, reward in zip(rollouts, self._given, strict=True)
        ]

    def measure(self, held: Sequence[Held]) -> dict[str, Any]:
        members: dict[str, list[int]] = {}
        for place, one in enumerate(held):
            members.setdefault(one.uid, []).append(place)
        groups = [
            RewardGroup(
                prompts=len({tuple(held[place].row.prompt) for place in places}),
                rewards=[self._given[place] for place in places],
                true_rewards=[self._true.values[place] for place in places] if self._shuffles else None,
                tokens=[len(held[place].row.scored) for place in places],
                truncated=sum(self.rollouts[place].episode.ending == "truncated" for place in places),
            )
            for places in members.values()
        ]
        shown = max(zip(groups, members.values(), strict=True), key=lambda pair: pair[0].is_informative())[1]
        return {
            "groups": groups,
            "components": self._true.components,
            "timeouts": self._true.timeouts,
            "kl": _kl(held) if self._settings.kl_coef else None,
            "samples": [sample_of(held[place].row, self.training.renderer, self._given[place]) for place in shown],
        }


def _kl(held: Sequence[Held]) -> float:
    gaps = torch.cat([one.values["ref_log_prob"] - one.values["old_log_probs"] for one in held]).double()
    return (gaps.exp() - gaps - 1).sum().item() / max(1, len(gaps))


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    with open_reward(job) as score:
        return loop.train(job, progress, lambda config, training: Trainer(config, training, score))
