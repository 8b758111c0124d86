"""The worker for supervised fine-tuning on verl, with its SFT trainer for Ray."""

from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.sft_trainer_ray import SFTTrainer
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass

from tuneproof.stages.recipes import TrainRecipe
from tuneproof.stages.stage import TrainStage
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.training.validation import train_and_validate
from tuneproof.workers.verl.card_shares import micro_batch_tokens
from tuneproof.workers.verl.cluster import cluster_card_bytes, ray_cluster
from tuneproof.workers.verl.training import VerlTraining, compose_config
from tuneproof.workers.verl.translation import VerlInputs, sft_settings


class VerlSFTTrainer(SFTTrainer):
    """verl 0.9.1 has no hooks here, so the calls that update and that save are wrapped."""

    def __init__(self, config: Any, training: VerlTraining) -> None:
        super().__init__(config)
        self._training = training
        self._train_batch, self.training_client.train_batch = self.training_client.train_batch, self._update
        self._save_checkpoint, self.ckpt_handler.save_checkpoint = self.ckpt_handler.save_checkpoint, self._save

    @staticmethod
    def configure(recipe: TrainRecipe, inputs: VerlInputs) -> Any:
        """Return verl's config, which verl has instantiated before anything starts."""
        config = compose_config("sft_trainer_engine", sft_settings(recipe, inputs))
        for part in (config.model, config.engine, config.optim, config.checkpoint):
            omega_conf_to_dataclass(part)
        return config

    def _build_dataloader(self) -> None:
        """Keep the schedule's order. verl's own loader always shuffles, and forks eight readers."""
        super()._build_dataloader()
        self.train_sampler: Any = DistributedSampler(self.train_dataset, num_replicas=1, rank=0, shuffle=False)
        self.train_dataloader = StatefulDataLoader(
            self.train_dataset, self.global_batch_size, sampler=self.train_sampler, collate_fn=self.collate_fn
        )

    def _update(self, data: Any) -> Any:
        self._training.event_log.clock.restart()
        rows = []
        for ids, mask in zip(data["input_ids"].unbind(), data["loss_mask"].unbind(), strict=True):
            scored = mask.nonzero()[:, 0].tolist()
            rows.append(TokenRow(ids.tolist(), scored, start=scored[0] if scored else len(ids)))
        self._training.before_update(rows)
        output = self._train_batch(data)
        metrics = tensordict_utils.get(output.get(), "metrics")
        stops = sum(token in self._training.renderer.stop_ids for row in rows for token in row.scored_ids)
        self._training.after_update(rows, loss=metrics["loss"], grad_norm=metrics["grad_norm"], stop_tokens=stops)
        return output

    def _save(self, step: int) -> None:
        self._save_checkpoint(step)
        self._training.after_saving(step)


def write_inputs(training: VerlTraining) -> VerlInputs:
    return training.write_inputs([(training.rows[index].ids, training.rows[index].mask()) for index in training.order])


def run(stage: TrainStage, progress: Reporter) -> Outputs:
    return train_and_validate(stage, progress, partial(_take_all_steps, stage, progress))


def _take_all_steps(stage: TrainStage, progress: Reporter) -> Outputs:
    with environment_for(stage) as environment:
        training = VerlTraining(stage, progress, environment)
        inputs = write_inputs(training)
        config = VerlSFTTrainer.configure(stage.recipe, inputs)
    with ray_cluster(stage, progress):
        if stage.recipe.runtime.device == "cuda":
            tokens = micro_batch_tokens(stage.recipe, inputs, has_critic=False, card=cluster_card_bytes())
            config = VerlSFTTrainer.configure(stage.recipe, inputs._replace(token_budget=tokens))
        trainer = VerlSFTTrainer(config, training)
        return training.train(trainer.training_client, trainer.fit)
