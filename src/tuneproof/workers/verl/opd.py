"""On-policy distillation, with verl's loss on the sampled tokens, and its teacher unless that is a server."""

from collections.abc import Sequence
from typing import Any

import torch
from verl.experimental.teacher_loop.teacher_manager import AsyncTeacherLLMServerManager
from verl.utils.config import omega_conf_to_dataclass

from tuneproof.proof.evidence import Alignment
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.training.teacher import open_teacher, reads_for_itself
from tuneproof.workers.verl import loop
from tuneproof.workers.verl.episodes import Held, fields_of, together
from tuneproof.workers.verl.session import VerlTraining


class Trainer(loop.Trainer):
    watched = ("teacher_logprobs",)
    _health: Alignment | None = None

    def __init__(self, config: Any, training: VerlTraining) -> None:
        super().__init__(config, training)
        self.use_teacher_policy = not training.job.server
        self._reader = open_teacher(training, lambda renderer: self._score) if reads_for_itself(training.job) else None

    def _init_resource_pool_mgr(self) -> None:
        """A served teacher needs verl's loss, but none of its GPUs."""
        self.config.distillation.enabled = self.use_teacher_policy
        super()._init_resource_pool_mgr()
        self.config.distillation.enabled = True

    def on_train_begin(self) -> None:
        super().on_train_begin()
        self.distillation_config = omega_conf_to_dataclass(self.config.distillation)

    def _score(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        teacher = AsyncTeacherLLMServerManager(self.config, self.get_teacher_client())
        taught = together(teacher.compute_teacher_logprobs_single(row.ids) for row in rows)
        return [[values[at - 1].item() for at in row.scored] for row, (_, values) in zip(rows, taught, strict=True)]

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
        if self._reader:
            targets, self._health = self._reader.teach(rollouts)
        else:
            rows = [rollout.row for rollout in rollouts]
            targets = [
                dict(zip(row.scored, own, strict=True)) for row, own in zip(rows, self._score(rows), strict=True)
            ]
        return [_with_targets(rollout, own) for rollout, own in zip(rollouts, targets, strict=True)]

    def measure(self, held: Sequence[Held]) -> dict[str, Any]:
        """Half the squared gap estimates the KL, and unlike the gap's mean it cannot cancel out."""
        gaps = torch.cat([one.values["old_log_probs"] - one.values["teacher_logprobs"] for one in held])
        return {"teacher_gap": gaps.square().sum().item() / 2 / max(1, len(gaps)), "alignment": self._health}


def _with_targets(rollout: Rollout, targets: dict[int, float]) -> dict[str, Any]:
    """As verl's teachers give them: for the whole sequence, and each about the token after it."""
    rollout.train_only_on(targets)
    ids = rollout.row.ids
    following = {"teacher_ids": [*ids[1:], 0], "teacher_logprobs": [targets.get(at + 1, 0.0) for at in range(len(ids))]}
    return fields_of(rollout, 0.0, is_masked=False) | {
        key: torch.tensor(one)[:, None] for key, one in following.items()
    }


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    return loop.train(job, progress, Trainer)
