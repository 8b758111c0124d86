"""On-policy distillation, on trl's DistillationTrainer: reverse KL to the teacher, on the student's own samples."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import DistillationConfig, DistillationTrainer

from tuneproof.methods.opd import Opd
from tuneproof.proof.evidence import ADAPTER
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.loading import bare_twin, load_adapter, load_base, without_peft
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.token_tree.scoring import tree_divergences
from tuneproof.workers.training.teacher import AlignedTeacher, open_teacher, reads_for_itself
from tuneproof.workers.trl.mixins import OwnBatches, Playing
from tuneproof.workers.trl.rows import loss_mask, sampled_rows
from tuneproof.workers.trl.session import TrlTraining, train
from tuneproof.workers.trl.witness import OpdWitness

TARGETS = "teacher_targets"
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

    def log_probs(self, model: Any, rows: list[TokenRow], temperature: float = 1.0) -> Tensor:
        return plain_log_probs(model, rows, temperature)

    def _compute_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        return (self.full_loss if self.estimator == "full" else self.sampled_loss)(student, inputs, tokens)

    def full_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        return super()._compute_loss(student, inputs, tokens)

    def rows_of(self, inputs: dict[str, Any]) -> list[TokenRow]:
        return [row for row in sampled_rows(inputs) if row.scored]

    def taught(self, rows: list[TokenRow], inputs: dict[str, Any]) -> Tensor:
        return self.log_probs(self.teacher, rows, self.temperature)

    def sampled_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        """stopgrad(S - T) * S per token, whose expected gradient is that of the reverse KL."""
        if not (rows := self.rows_of(inputs)):
            nothing = sum(one.flatten()[0] * 0 for one in student.parameters() if one.requires_grad)
            return nothing, nothing.detach(), loss_mask(inputs).sum(), None  # type: ignore[union-attr,return-value]
        own = self.log_probs(student, rows, self.temperature)
        with torch.no_grad():
            gap = own - self.taught(rows, inputs)
        # Half the squared gap estimates the KL too, and unlike the gap's mean it cannot cancel out.
        self.estimated_gap = (gap.square().sum() / 2 / tokens).item()
        return (gap * own).sum() / tokens, -own.detach().sum(), loss_mask(inputs).sum(), None


class OnTree(OwnBatches, Estimators):
    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        return self.with_pictures(sampled_rows(inputs), inputs)

    def rows_of(self, inputs: dict[str, Any]) -> list[TokenRow]:
        """With their images."""
        return sorted(self.scoring, key=lambda row: row.place)

    def full_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> Loss:
        divergences, entropies = tree_divergences(
            student, self.teacher, self.scoring, self.temperature, self.training.activations
        )
        return divergences.sum() / tokens, entropies.sum(), loss_mask(inputs).sum(), None


class Translated(Estimators):
    """With a teacher that reads for itself. Its log-probs come with the batch, as targets for the student's tokens."""

    reader: AlignedTeacher
    draft: Any

    def play(self) -> list[list[int]]:
        ids = super().play()
        self._targets, self.draft.alignment = self.reader.teach(self.rollouts)
        for rollout, targets in zip(self.rollouts, self._targets, strict=True):
            rollout.train_only_on(targets)
        return ids

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        rows = [torch.tensor(one.aligned(own)) for one, own in zip(self.rollouts, self._targets, strict=True)]
        return batch | {TARGETS: pad_sequence(rows, batch_first=True).to(batch["completion_ids"].device)}

    def taught(self, rows: list[TokenRow], inputs: dict[str, Any]) -> Tensor:
        return inputs[TARGETS][loss_mask(inputs).bool()]


class Stock(OpdWitness, Estimators):
    pass


class Fast(OpdWitness, OnTree):
    pass


class StockTranslated(OpdWitness, Translated):
    pass


class FastTranslated(OpdWitness, OnTree, Translated):
    pass


def build(training: TrlTraining) -> Any:
    job, settings = training.job, training.recipe.settings
    assert isinstance(settings, Opd)
    if is_translated := reads_for_itself(job):
        reader = open_teacher(
            training, lambda own: FrozenModel(_load(training, own), job.recipe.runtime, settings.temperature).score
        )
        # trl wants a teacher of the student's vocabulary. This one takes no memory, and is never called.
        teacher, kind = bare_twin(training.model), FastTranslated if training.has_own_passes else StockTranslated
    else:
        training.require_tree_support(without_peft(teacher := _load(training, training.renderer)), "teacher")
        kind = Fast if training.on_tree else Stock
    estimator = training.notes["estimator"] = "sampled" if is_translated or settings.estimator == "sampled" else "full"
    arguments = DistillationConfig(**training.sampling_arguments(), beta=REVERSE_KL)
    trainer = training.build(
        kind, args=arguments, teacher_model=teacher, estimator=estimator, train_dataset=training.prompts()
    )
    if is_translated:
        trainer.reader = reader
    return trainer


def _load(training: TrlTraining, renderer: Renderer) -> Any:
    job = training.job
    is_twin = job.files["teacher"] == job.files["model"]
    teacher = bare_twin(training.model) if is_twin else load_base(job.files["teacher"], job.recipe.runtime, renderer)
    # Not merged: a student that equals its teacher must then show a gap of exactly nothing.
    return load_adapter(teacher, job.inputs["teacher"] / ADAPTER) if "teacher" in job.inputs else teacher


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    return train(job, progress, build)
