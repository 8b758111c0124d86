"""On-policy distillation, on trl's DistillationTrainer: reverse KL to the teacher, on the student's own samples."""

from typing import Any

import torch
from torch import Tensor
from trl import DistillationConfig, DistillationTrainer

from tuneproof.proof.evidence import ADAPTER
from tuneproof.recipe.recipes import TrainRecipe
from tuneproof.recipe.settings import Opd
from tuneproof.recipe.stage import Job
from tuneproof.workers.fast.scoring import tree_divergences
from tuneproof.workers.models import bare_twin, load_adapter, load_base
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.plain import plain_log_probs
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.rows import Row
from tuneproof.workers.trl.mixins import OwnBatches, Playing
from tuneproof.workers.trl.rows import loss_mask, sampled_rows
from tuneproof.workers.trl.session import Session, train
from tuneproof.workers.trl.witness import OpdWitness

REVERSE_KL = 1.0
"""trl's `beta`, which here picks the divergence."""
Loss = tuple[Tensor, Tensor, Tensor, None]
"""As trl has it: the loss, the summed entropy, the number of tokens, and statistics for several teachers."""


class Estimators(Playing, DistillationTrainer):
    estimated_gap: float | None

    def __init__(self, *args: Any, estimator: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.estimator, self.teacher = estimator, self.teacher_models[None]

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        return self.play()

    def log_probs(self, model: Any, rows: list[Row], temperature: float = 1.0) -> Tensor:
        return plain_log_probs(model, rows, temperature)

    def _compute_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        return (self.full_loss if self.estimator == "full" else self.sampled_loss)(student, inputs, tokens)

    def full_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        return super()._compute_loss(student, inputs, tokens)

    def sampled_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        """stopgrad(S - T) * S per token, whose expected gradient is that of the reverse KL."""
        if not (rows := [row for row in sampled_rows(inputs) if row.scored]):
            return self.full_loss(student, inputs, tokens)  # Nothing carries loss, so either estimator gives zero.
        own = self.log_probs(student, rows, self.temperature)
        with torch.no_grad():
            gap = own - self.log_probs(self.teacher, rows, self.temperature)
        # Half the squared gap estimates the KL too, and unlike the gap's mean it cannot cancel out.
        self.estimated_gap = (gap.square().sum() / 2 / tokens).item()
        return (gap * own).sum() / tokens, -own.detach().sum(), loss_mask(inputs).sum(), None


class OnTree(OwnBatches, Estimators):
    def learning_rows(self, inputs: dict[str, Any]) -> list[Row]:
        return sampled_rows(inputs)

    def full_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        divergences, entropies = tree_divergences(
            student, self.teacher, self.scoring, self.temperature, self.session.tape
        )
        return divergences.sum() / tokens, entropies.sum(), loss_mask(inputs).sum(), None


class Stock(OpdWitness, Estimators):
    pass


class Fast(OpdWitness, OnTree):
    pass


def build(session: Session) -> Any:
    job, settings = session.job, session.recipe.settings
    assert isinstance(settings, Opd)
    if job.files["teacher"] == job.files["model"]:
        teacher = bare_twin(session.model)
    else:
        teacher = load_base(job.files["teacher"], session.recipe.runtime, session.renderer)
        session.require_tree_support(teacher, "teacher")
    if taught_by := job.inputs.get("teacher"):
        # Not merged: a student that equals its teacher must then show a gap of exactly nothing.
        teacher = load_adapter(teacher, taught_by / ADAPTER)
    return session.build(
        Fast if session.on_tree else Stock,
        args=DistillationConfig(**session.arguments(), beta=REVERSE_KL),
        teacher_model=teacher,
        estimator=settings.estimator,
        train_dataset=session.prompts(),
    )


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    return train(job, progress, build)
