"""Supervised fine-tuning, on trl's SFTTrainer. The loss is on the target and its stop token."""

from typing import Any

from datasets import Dataset
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from tuneproof.recipe.recipes import TrainRecipe
from tuneproof.recipe.stage import Job
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.tree import tree_log_probs
from tuneproof.workers.trl.mixins import TreeBatches
from tuneproof.workers.trl.rows import IGNORED, Row, columns, labelled_rows
from tuneproof.workers.trl.session import Session
from tuneproof.workers.trl.witness import SftWitness


class Stock(SftWitness, SFTTrainer):
    pass


class Fast(SftWitness, TreeBatches, SFTTrainer):
    def learning_rows(self, inputs: dict[str, Any]) -> list[Row]:
        return labelled_rows(inputs)

    def loss_of(self, rows: list[Row], model: Any, inputs: dict[str, Any]) -> Tensor:
        return -tree_log_probs(self.model, *columns(rows)).sum() / (inputs["labels"][:, 1:] != IGNORED).sum()


def build(session: Session) -> Any:
    rows = []
    for index in session.order:
        prompt, target = session.prompt_ids[index], session.renderer.target(session.examples[index].target)
        rows.append({"input_ids": prompt + target, "labels": [IGNORED] * len(prompt) + target})
    config = SFTConfig(
        **session.arguments(),
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        router_aux_loss_coef=0.0,
    )
    trainer = session.build(Fast if session.on_tree else Stock, args=config, train_dataset=Dataset.from_list(rows))
    # trl 1.20 can average over the whole update's tokens for any model, but transformers only asks it to for some.
    trainer.model_accepts_loss_kwargs = True
    return trainer


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    session = Session(job, progress)
    return session.train(build(session))
