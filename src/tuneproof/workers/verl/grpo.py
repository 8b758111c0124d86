"""GRPO, with verl's loss."""

from collections.abc import Sequence
from typing import Any

import torch

from tuneproof.proof.evidence import Group
from tuneproof.recipe.recipes import TrainRecipe
from tuneproof.recipe.settings import Grpo, Ppo
from tuneproof.recipe.stage import Job
from tuneproof.workers.journal import sample_of
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.playing import Rollout
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.rewarding import Reward, open_reward
from tuneproof.workers.verl import loop
from tuneproof.workers.verl.episodes import Held, fields_of
from tuneproof.workers.verl.session import Session


class Trainer(loop.Trainer):
    def __init__(self, config: Any, session: Session, score: Reward) -> None:
        super().__init__(config, session)
        assert isinstance(session.recipe.settings, Grpo | Ppo)
        self._score, self._settings = score, session.recipe.settings
        self._shuffles, self._masks = (
            getattr(self._settings, key, False) for key in ("shuffle_rewards", "mask_truncated")
        )
        self.watched = ("ref_log_prob",) * bool(self._settings.kl_coef)

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
        settings, moment = self._settings, self.session.moment(self.global_steps - 1)
        self._true = self._score([rollout.episode for rollout in rollouts], moment)
        self._given = self._true.shuffled(settings.group_size, moment.seed) if self._shuffles else self._true.values
        return [
            fields_of(rollout, reward, self._masks and rollout.episode.ending == "truncated")
            for rollout, reward in zip(rollouts, self._given, strict=True)
        ]

    def measure(self, held: Sequence[Held]) -> dict[str, Any]:
        members: dict[str, list[int]] = {}
        for place, one in enumerate(held):
            members.setdefault(one.uid, []).append(place)
        groups = [
            Group(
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
            "samples": [sample_of(held[place].row, self.session.renderer, self._given[place]) for place in shown],
        }


def _kl(held: Sequence[Held]) -> float:
    gaps = torch.cat([one.values["ref_log_prob"] - one.values["old_log_probs"] for one in held]).double()
    return (gaps.exp() - gaps - 1).sum().item() / max(1, len(gaps))


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    with open_reward(job) as score:
        return loop.train(job, progress, lambda config, session: Trainer(config, session, score))
