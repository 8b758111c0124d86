"""On-policy distillation, with verl's teacher and its loss on the sampled tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from verl.experimental.teacher_loop.teacher_manager import AsyncTeacherLLMServerManager

from tuneproof.recipe.recipes import TrainRecipe
from tuneproof.recipe.stage import Job
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.playing import Rollout
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.verl import ppo
from tuneproof.workers.verl.episodes import Held, fields_of, together


class Trainer(ppo.Trainer):
    watched = ("teacher_logprobs",)

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
        teacher = AsyncTeacherLLMServerManager(self.config, self.get_teacher_client())
        taught = together(teacher.compute_teacher_logprobs_single(rollout.row.ids) for rollout in rollouts)
        return [
            fields_of(rollout, 0.0, is_masked=False) | {"teacher_ids": ids, "teacher_logprobs": log_probs}
            for rollout, (ids, log_probs) in zip(rollouts, taught, strict=True)
        ]

    def measure(self, held: Sequence[Held]) -> dict[str, Any]:
        """Half the squared gap estimates the KL, and unlike the gap's mean it cannot cancel out."""
        gaps = torch.cat([one.values["old_log_probs"] - one.values["teacher_logprobs"] for one in held])
        return {"teacher_gap": gaps.square().mean().item() / 2}


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    return ppo.train(job, progress, Trainer)
