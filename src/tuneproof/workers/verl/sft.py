"""Supervised fine-tuning, on verl's SFT trainer for Ray."""

from typing import Any

from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.sft_trainer_ray import SFTTrainer
from verl.utils import tensordict_utils

from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.verl.cluster import cluster
from tuneproof.workers.verl.composing import sft_config
from tuneproof.workers.verl.session import VerlTraining
from tuneproof.workers.verl.translation import sft_settings


class Trainer(SFTTrainer):
    """verl 0.9.1 has no hooks here, so the calls that update and that save are wrapped."""

    def __init__(self, config: Any, training: VerlTraining) -> None:
        super().__init__(config)
        self._session = training
        self._train_batch, self.training_client.train_batch = self.training_client.train_batch, self._update
        self._save_checkpoint, self.ckpt_handler.save_checkpoint = self.ckpt_handler.save_checkpoint, self._save

    def _build_dataloader(self) -> None:
        """verl's always shuffles, and forks eight readers."""
        super()._build_dataloader()
        self.train_sampler: Any = DistributedSampler(self.train_dataset, num_replicas=1, rank=0, shuffle=False)
        self.train_dataloader = StatefulDataLoader(
            self.train_dataset, self.global_batch_size, sampler=self.train_sampler, collate_fn=self.collate_fn
        )

    def _update(self, data: Any) -> Any:
        rows = []
        for ids, mask in zip(data["input_ids"].unbind(), data["loss_mask"].unbind(), strict=True):
            rows.append(TokenRow(ids.tolist(), scored := mask.nonzero()[:, 0].tolist(), [*scored, len(ids)][0]))
        self._session.before_update(rows)
        output = self._train_batch(data)
        metrics, stop_ids = tensordict_utils.get(output.get(), "metrics"), self._session.renderer.stop_ids
        stops = sum(token in stop_ids for row in rows for token in row.targets)
        self._session.after_update(rows, loss=metrics["loss"], grad_norm=metrics["grad_norm"], stop_tokens=stops)
        return output

    def _save(self, step: int) -> None:
        self._save_checkpoint(step)
        self._session.after_saving(step)


def configure(training: VerlTraining) -> Any:
    rows = [(training.rows[index].ids, training.rows[index].mask()) for index in training.order]
    return sft_config(sft_settings(training.recipe, training.hand_over(rows)))


def run(job: Job[TrainRecipe], progress: Reporter) -> Outputs:
    with environment_for(job) as world:
        config = configure(training := VerlTraining(job, progress, world))
    with cluster(job, progress):
        trainer = Trainer(config, training)
        return training.train(trainer.training_client, trainer.fit)
