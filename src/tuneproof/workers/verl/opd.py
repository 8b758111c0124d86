"""The worker for on-policy distillation on verl: its loss on the sampled tokens, and its teacher or a served one."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from verl.experimental.teacher_loop.teacher_manager import AsyncTeacherLLMServerManager
from verl.utils.config import omega_conf_to_dataclass

from tuneproof.proof.evidence import Alignment
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.training.teacher import may_be_the_student_rounded, open_teacher, reads_for_itself
from tuneproof.workers.verl import on_policy
from tuneproof.workers.verl.on_policy import StoredTrajectory, Trajectory, VerlOnPolicyTrainer
from tuneproof.workers.verl.training import VerlTraining
from tuneproof.workers.verl.translation import (
    TEACHER,
    TEACHER_CHUNK_TOKENS,
    VLLM_OPTIONS,
    VerlInputs,
    VerlSettings,
    under,
)


class VerlOPDTrainer(VerlOnPolicyTrainer):
    evidence_fields = ("teacher_logprobs",)
    _alignment: Alignment | None = None
    _rounding_gap: float | None = None

    def __init__(self, config: Any, training: VerlTraining) -> None:
        super().__init__(config, training)
        self.use_teacher_policy = not training.stage.server
        is_aligned = reads_for_itself(training.stage)
        self._aligned_teacher = open_teacher(training, lambda renderer: self._teacher_log_probs) if is_aligned else None

    @staticmethod
    def method_settings(recipe: TrainRecipe, inputs: VerlInputs) -> VerlSettings:
        loss = {"loss_mode": "k1", "use_policy_gradient": True, "use_task_rewards": False, "loss_max_clamp": None}
        context = inputs.teacher_context or inputs.longest + 1
        server = {
            "tensor_model_parallel_size": 1,
            "max_model_len": context,
            # verl would take the student's lengths, and refuse a teacher of another tokenizer with a shorter context.
            "prompt_length": context - 2,
            "response_length": 1,
            "max_num_batched_tokens": TEACHER_CHUNK_TOKENS,
            "temperature": 1.0,
            **VLLM_OPTIONS,
        }
        return {
            **under("distillation", {"enabled": True, "nnodes": 1, "n_gpus_per_node": 1}),
            **under("distillation.distillation_loss", loss),
            **under(TEACHER, {"model_path": str(inputs.teacher), **under("inference", server)}),
        }

    def _init_resource_pool_mgr(self) -> None:
        """A served teacher needs verl's loss, but none of its GPUs."""
        self.config.distillation.enabled = self.use_teacher_policy
        super()._init_resource_pool_mgr()
        self.config.distillation.enabled = True

    def on_train_begin(self) -> None:
        super().on_train_begin()
        self.distillation_config = omega_conf_to_dataclass(self.config.distillation)

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[Trajectory]:
        if self.global_steps == 1:
            with self.training.event_log.clock.paused():
                self.training.check_loaded("teacher", lambda rows, _: list(chain(*self._teacher_log_probs(rows))))
        if self._aligned_teacher:
            taught, self._alignment = self._aligned_teacher.teach(rollouts)
        else:
            rows = [rollout.row for rollout in rollouts]
            pairs = zip(rows, self._teacher_log_probs(rows), strict=True)
            taught = [dict(zip(row.scored, log_probs, strict=True)) for row, log_probs in pairs]
        return [_taught_trajectory(*pair) for pair in zip(rollouts, taught, strict=True)]

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        if may_be_the_student_rounded(self.training.stage):  # Only now has the sampler given its memory back.
            self._rounding_gap = self.training.event_log.rounding_gap([rollout.row for rollout in self.rollouts])
        return super()._update_actor(batch, metrics)

    def _teacher_log_probs(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        teacher = AsyncTeacherLLMServerManager(self.config, self.get_teacher_client())
        replies = on_policy.await_all(teacher.compute_teacher_logprobs_single(row.ids) for row in rows)
        pairs = zip(rows, replies, strict=True)
        return [[log_probs[position - 1].item() for position in row.scored] for row, (_, log_probs) in pairs]

    def step_evidence(self, stored: Sequence[StoredTrajectory]) -> dict[str, Any]:
        # Half the squared gap estimates the KL, and unlike the gap's mean it cannot cancel out.
        gaps = on_policy.log_prob_gaps(stored, "old_log_probs", "teacher_logprobs")
        gap = gaps.square().sum().item() / 2 / max(1, len(gaps))
        return {"teacher_gap": gap, "rounding_gap": self._rounding_gap, "alignment": self._alignment}


def _taught_trajectory(rollout: Rollout, taught: dict[int, float]) -> Trajectory:
    """Lay the log-probs out as verl's teachers do: for the whole sequence, and each about the token after it."""
    rollout.train_only_on(taught)
    ids = rollout.row.ids
    return on_policy.trajectory_of(rollout) | {
        "teacher_ids": torch.tensor([*ids[1:], 0])[:, None],
        "teacher_logprobs": torch.tensor([taught.get(position + 1, 0.0) for position in range(len(ids))])[:, None],
    }


run = VerlOPDTrainer.run
