"""Supervised fine-tuning, on trl's SFTTrainer. The loss is on the replies and their stop tokens."""

from functools import partial
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.trl.rows import EXAMPLE, IGNORED, labelled_rows
from tuneproof.workers.trl.training import TrlTraining, train
from tuneproof.workers.trl.tree_trainer import TreeTrainer


class TreeSFTTrainer(TreeTrainer, SFTTrainer):
    def __init__(self, training: TrlTraining) -> None:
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
        super().__init__(training, args=config, train_dataset=Dataset.from_list(data))
        # trl 1.20 can average over the whole update's tokens for any model, but transformers only asks it to for some.
        self.model_accepts_loss_kwargs = True
        if training.replaces_forward_pass:  # They find a row's images by its example, which trl's collator drops.
            collate: Any = vars(self)["data_collator"]
            self.data_collator = lambda rows: collate(rows) | {EXAMPLE: torch.tensor([row[EXAMPLE] for row in rows])}

    def learning_rows(self, inputs: dict[str, Any]) -> list[TokenRow]:
        return labelled_rows(inputs)

    def loss_of(self, rows: list[TokenRow], model: Any, inputs: dict[str, Any]) -> Tensor:
        return -self.log_probs(self.model, rows).sum() / (inputs["labels"][:, 1:] != IGNORED).sum()


run = partial(train, trainer_class=TreeSFTTrainer)
