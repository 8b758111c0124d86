"""On-policy distillation, on trl's DistillationTrainer: reverse KL to the teacher, on the student's own samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import DistillationConfig

from tuneproof.proof.evidence import ADAPTER
from tuneproof.workers.models.loading import bare_twin, load_adapter, load_base, without_peft
from tuneproof.workers.models.log_probs import take_probe
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import RowScorer
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.token_tree.scoring import tree_divergences
from tuneproof.workers.training.teacher import may_be_the_student_rounded, open_teacher, reads_for_itself
from tuneproof.workers.trl.overrides import DistillationRolloutOverrides
from tuneproof.workers.trl.rows import EXAMPLE, loss_mask, sampled_rows
from tuneproof.workers.trl.training import TrlTraining, train
from tuneproof.workers.trl.tree_trainer import TreeTrainer

TAUGHT = "teacher_log_probs"
REVERSE_KL = 1.0
"""trl's `beta`, which here picks the divergence."""


class TreeDistillationTrainer(TreeTrainer, DistillationRolloutOverrides):
    """The methods stand in the order in which a step calls them.

    Either `teacher` is given the student's ids, or an `aligned_teacher` reads each episode in its own tokens. The
    log-probs of the latter come with the batch, one for each of the student's tokens.
    """

    def __init__(self, training: TrlTraining) -> None:
        settings: Any = training.recipe.settings

        def local_scorer(renderer: Renderer) -> RowScorer:
            return FrozenModel(_load_teacher(training, renderer), training.recipe.runtime, settings.temperature).score

        self.aligned_teacher = open_teacher(training, local_scorer) if reads_for_itself(training.stage) else None
        if self.aligned_teacher:
            # trl wants a teacher of the student's vocabulary. This one takes no memory, and is never called.
            teacher = bare_twin(training.model)
        else:
            teacher = _load_teacher(training, training.renderer)
            training.require_tree_support(without_peft(teacher), "teacher")
        self.estimator = "sampled" if self.aligned_teacher or settings.estimator == "sampled" else "full"
        training.notes["estimator"] = self.estimator
        config = DistillationConfig(**training.sampling_arguments(), beta=REVERSE_KL)
        super().__init__(training, args=config, teacher_model=teacher, train_dataset=training.prompts())
        self.teacher = self.teacher_models[None]

    def prompt_ids(self, prompts: list[str]) -> list[list[int]]:
        """Return the tokens of each prompt, which is the index of an example."""
        self.examples = list(map(int, prompts))
        return [self.training.rows[index].ids for index in self.examples]

    def generate_completions(self, *_: Any) -> list[list[int]]:
        self.sample_rollouts(self.examples)
        if self.aligned_teacher:
            self._taught, self.recorder.step.alignment = self.aligned_teacher.teach(self.rollouts)
            for rollout, taught in zip(self.rollouts, self._taught, strict=True):
                rollout.train_only_on(taught)
        if may_be_the_student_rounded(self.training.stage):
            rows = [rollout.row for rollout in self.rollouts]
            self.recorder.step.rounding_gap = self.recorder.event_log.rounding_gap(rows, self.settings.temperature)
        return [rollout.episode.ids for rollout in self.rollouts]

    def loss_masks(self) -> list[list[int]]:
        return [rollout.row.mask()[rollout.row.start :] for rollout in self.rollouts]

    def finish_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch[EXAMPLE] = torch.tensor(self.examples)
        if self.aligned_teacher:
            pairs = zip(self.rollouts, self._taught, strict=True)
            by_row = [torch.tensor(rollout.aligned(taught)) for rollout, taught in pairs]
            batch[TAUGHT] = pad_sequence(by_row, batch_first=True).to(batch["completion_ids"].device)
        return batch

    def distillation_loss(self, by_trl: Callable[[], Any], student: Any, inputs: dict[str, Any], tokens: Tensor) -> Any:
        """Return what trl does: the loss, the summed entropy, the number of tokens, and statistics by teacher."""
        if self.estimator == "sampled":
            loss, entropy, gap = self._sampled_loss(student, inputs, tokens)
        elif self.training.on_tree:
            divergences, entropies = tree_divergences(
                student, self.teacher, self.current_rows, self.temperature, self.training.activations, self.prefix
            )
            loss = gap = divergences.sum() / tokens
            entropy = entropies.sum()
        else:
            result = by_trl()
            self.recorder.record_teacher_gap(result[0])
            return result
        self.recorder.record_teacher_gap(gap)
        return loss, entropy, loss_mask(inputs).sum(), None

    def _sampled_loss(self, student: Any, inputs: dict[str, Any], tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, and estimates of the summed entropy and of the gap to the teacher.

        With the log-probs S and T, a token's loss is stopgrad(S - T) * S. Its expected gradient is the reverse KL's.
        """
        if self.training.replaces_forward_pass:
            rows = sorted(self.current_rows, key=lambda row: row.place)
        else:
            rows = [row for row in sampled_rows(inputs) if row.scored]
        if not rows:
            zero: Any = sum(parameter.flatten()[0] * 0 for parameter in student.parameters() if parameter.requires_grad)
            return zero, zero.detach(), zero
        by_student = self.log_probs(student, rows, self.temperature)
        with torch.no_grad():
            if self.aligned_teacher:
                gap = by_student - inputs[TAUGHT][loss_mask(inputs).bool()]
            else:
                gap = by_student - self.log_probs(self.teacher, rows, self.temperature)
        # Half the squared gap estimates the KL too, and unlike the gap's mean it cannot cancel out.
        return (gap * by_student).sum() / tokens, -by_student.detach().sum(), gap.square().sum() / 2 / tokens


def _load_teacher(training: TrlTraining, renderer: Renderer) -> Any:
    stage = training.stage
    is_twin = stage.files["teacher"] == stage.files["model"]
    teacher = (
        bare_twin(training.model) if is_twin else load_base(stage.files["teacher"], stage.recipe.runtime, renderer)
    )
    if "teacher" in stage.inputs:
        # The adapter is not merged: a student that equals its teacher must then show a gap of exactly nothing.
        teacher = load_adapter(teacher, stage.inputs["teacher"] / ADAPTER)
    training.check_loaded("teacher", partial(take_probe, teacher))
    return teacher


run = partial(train, trainer_class=TreeDistillationTrainer)
