"""Supervised fine-tuning, on trl's SFTTrainer. The loss is on the replies and their stop tokens."""

from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.trl.mixins import InSession, OwnBatches
from tuneproof.workers.trl.rows import IGNORED, labelled_rows
from tuneproof.workers.trl.session import EXAMPLE, TrlTraining, train
from tuneproof.workers.trl.witness import SftWitness


class Stock(SftWitness, InSession, SFTTrainer):
    pass


class Fast(SftWitness, OwnBatches, SFTTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        collate: Any = vars(self)["data_collator"]
        self.data_collator = lambda rows: collate(rows) | {EXAMPLE: torch.tensor([row[EXAMPLE] for row in rows])}

    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        return self.with_pictures(labelled_rows(inputs), inputs)

    def loss_of(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor:
        return -self.log_probs(self.model, rows).sum() / (inputs["labels"][:, 1:] != IGNORED).sum()


def build(training: TrlTraining) -> Any:
    data = []
    for index in training.order:
        row = training.rows[index]
        labels = [token if is_scored else IGNORED for token, is_scored in zip(row.ids, row.mask(), strict=True)]
        data.append({"input_ids": row.ids, "labels": labels, EXAMPLE: index})
    config = SFTConfig(
        **training.arguments(),
        shuffle_dataset=False,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        max_length=None,
        router_aux_loss_coef=0.0,
    )
    trainer_class = Fast if training.has_own_passes else Stock
    trainer = training.build(trainer_class, args=config, train_dataset=Dataset.from_list(data))
    # trl 1.20 can average over the whole update's tokens for any model, but transformers only asks it to for some.
    trainer.model_accepts_loss_kwargs = True
    return trainer


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    return train(job, progress, build)
