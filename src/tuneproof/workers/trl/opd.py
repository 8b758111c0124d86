"""On-policy distillation, on trl's DistillationTrainer: reverse KL to the teacher, on the student's own samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from trl import DistillationConfig, DistillationTrainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from tuneproof.proof.evidence import ADAPTER
from tuneproof.recipe.recipes import TrainRecipe
from tuneproof.recipe.settings import Opd
from tuneproof.recipe.stage import Job
from tuneproof.workers.models import load_adapter, load_base
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.tree import plain_log_probs, predictors, tree_log_probs
from tuneproof.workers.trl.mixins import RenderedPrompts, TreeBatches, TreeSampling
from tuneproof.workers.trl.rows import Row, columns, sampled_rows
from tuneproof.workers.trl.session import Session
from tuneproof.workers.trl.witness import OpdWitness

REVERSE_KL = 1.0
"""trl's `beta`, which here picks the divergence."""
Loss = tuple[Tensor, Tensor, Tensor, None]
"""As trl has it: the loss, the summed entropy, the number of tokens, and statistics for several teachers."""


class Estimators(RenderedPrompts, DistillationTrainer):
    log_probs: Callable[..., Tensor] = staticmethod(plain_log_probs)
    estimated_gap: float | None

    def __init__(self, *args: Any, estimator: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.estimator, self.teacher = estimator, self.teacher_models[None]

    def _compute_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        return (self.full_loss if self.estimator == "full" else self.sampled_loss)(student, inputs, tokens)

    def full_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        return super()._compute_loss(student, inputs, tokens)

    def sampled_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        """stopgrad(S - T) * S per token, whose expected gradient is that of the reverse KL."""
        batch = columns([row for row in sampled_rows(inputs) if row.scored])
        own = self.log_probs(student, *batch, self.temperature)
        with torch.no_grad():
            gap = own - self.log_probs(self.teacher, *batch, self.temperature)
        # Half the squared gap estimates the KL too, and unlike the gap's mean it cannot cancel out.
        self.estimated_gap = (gap.square().sum() / 2 / tokens).item()
        return (gap * own).sum() / tokens, -own.detach().sum(), inputs["completion_mask"].sum(), None


class OnTree(TreeSampling, TreeBatches, Estimators):
    log_probs = staticmethod(tree_log_probs)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        return self.sample_on_tree(prompt_ids)

    def learning_rows(self, inputs: dict[str, Any]) -> list[Row]:
        return sampled_rows(inputs)

    def full_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        batch = columns([row for row in sampled_rows(inputs) if row.scored])
        hidden, index = predictors(student, *batch)
        with torch.no_grad():
            teacher_hidden, _ = predictors(self.teacher, *batch)
        head, teacher_head = student.get_output_embeddings(), self.teacher.get_output_embeddings()
        loss, entropy, count = _chunked_divergence_loss(
            hidden[index],
            teacher_hidden[index],
            head.weight,
            teacher_head.weight,
            completion_mask=torch.ones_like(index),
            beta=self.beta,
            num_items_in_batch=tokens,
            student_lm_head_bias=head.bias,
            teacher_lm_head_bias=teacher_head.bias,
            temperature=self.temperature,
        )
        return loss, entropy.detach(), count, None


class Stock(OpdWitness, Estimators):
    pass


class Fast(OpdWitness, OnTree):
    pass


def build(session: Session) -> Any:
    job, settings = session.job, session.recipe.settings
    assert isinstance(settings, Opd)
    teacher = load_base(job.files["teacher"], session.recipe.runtime, session.renderer)
    if job.files["teacher"] != job.files["model"]:
        session.require_tree_support(teacher, "teacher")
    if taught_by := job.inputs.get("teacher"):
        # Not merged: a student that equals its teacher must then show a gap of exactly nothing.
        teacher = load_adapter(teacher, taught_by / ADAPTER)
    return session.build(
        Fast if session.on_tree else Stock,
        args=DistillationConfig(**session.arguments(), beta=REVERSE_KL),
        teacher_model=teacher,
        estimator=settings.estimator,
        **session.prompts(),
    )


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    session = Session(job, progress)
    return session.train(build(session))
