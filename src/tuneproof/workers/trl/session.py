"""What every method's training on trl shares: the model, its sampler, trl's common arguments, and the run itself."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback

from tuneproof.methods.spec import SamplingSettings
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.tasks.contract import Environment
from tuneproof.workers import interruption
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.budget import learning_budget, token_budget, within_memory
from tuneproof.workers.models.loading import load_base, save_adapter
from tuneproof.workers.rollouts.collector import Rollout, RolloutCollector
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.sampling.client import ServerFailed
from tuneproof.workers.sampling.samplers import LocalSampler, Sampler, decode_plainly
from tuneproof.workers.sampling.vllm_sampler import BESIDE_A_TRAINER, VllmSampler
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.applicability import tree_obstacle
from tuneproof.workers.token_tree.decoding import decode_on_tree
from tuneproof.workers.training.adapters import with_starting_adapter
from tuneproof.workers.training.checkpoints import CHECKPOINTS, last_good
from tuneproof.workers.training.plan import TrainingPlan
from tuneproof.workers.trl.resuming import Resumable
from tuneproof.workers.trl.witness import Watch

STOCK_BUDGETS = 1.5
"""Padded tokens in one of trl's own micro-batches, in token budgets."""
EXAMPLE = "example"
"""In a batch, the index of each row's example."""


def train(job: Job[TrainRecipe], progress: Reporter, build: Callable[["TrlTraining"], Any]) -> Outputs:
    """Our own passes retry a batch that does not fit. With trl's, the run resumes with a smaller micro-batch."""
    with environment_for(job) as world:

        def attempt() -> Outputs:
            training = TrlTraining(job, progress, world)
            return training.train(build(training))

        return within_memory(job.recipe.runtime.device, attempt)


class TrlTraining(TrainingPlan):
    def __init__(self, job: Job[TrainRecipe], progress: Reporter, world: Environment) -> None:
        super().__init__(job, progress, world)
        self.notes["fast_path"] = "on" if job.recipe.runtime.fast_path else "off"
        base = load_base(job.files["model"], job.recipe.runtime, self.renderer)
        self.require_tree_support(base, "model")
        self.activations, self.model = ActivationCache(), with_starting_adapter(job, base)

    @property
    def on_tree(self) -> bool:
        return self.notes["fast_path"] == "on"

    @property
    def has_own_passes(self) -> bool:
        """trl's forward pass would encode an image again for each of its samples."""
        return self.on_tree or self.recipe.runtime.vision

    @cached_property
    def sampler(self) -> Sampler:
        if self.has_separate_sampler:
            return VllmSampler(self.job.files["model"], self.recipe.lora.rank, self.recipe.seed, BESIDE_A_TRAINER)
        return LocalSampler(
            self.model, partial(decode_on_tree, activations=self.activations) if self.on_tree else decode_plainly
        )

    @property
    def has_separate_sampler(self) -> bool:
        return self.recipe.runtime.sampler == "vllm"

    @cached_property
    def collector(self) -> RolloutCollector:
        return self.collector_with(self.sampler)

    def sample(self, indices: list[int], done: int, width: int = 1) -> list[Rollout]:
        """With the adapter as it is now."""
        if isinstance(self.sampler, VllmSampler):
            save_adapter(self.model, folder := self.job.folder / CHECKPOINTS / "sampled")
            self.sampler.use(folder)
        self.activations.clear(capacity=learning_budget(self.model))
        rollouts = self.collect_rollouts(self.collector, indices, done, width)
        self.activations.stop_recording()
        return rollouts

    def require_tree_support(self, model: Any, role: str) -> None:
        """Falls back to stock trl, and says so, if the tree would be wrong for `model`."""
        if self.on_tree and (obstacle := tree_obstacle(model, self.recipe.runtime.vision)):
            self.notes["fast_path"] = f"off, because of the {role}: {obstacle}"
            self.progress.say(f"the fast path is {self.notes['fast_path']}")

    def arguments(self, is_whole: bool = False) -> dict[str, Any]:
        """For any of trl's config classes. Everything that shapes the result is set, whatever trl's default."""
        settings, runtime = self.recipe.settings, self.recipe.runtime
        rows = settings.batch_size * self.group_size
        micro = rows if is_whole or self.has_own_passes else self._micro_batch(rows)
        return {
            "output_dir": str(self.job.folder / CHECKPOINTS),
            "max_steps": settings.steps,
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": rows // micro,
            "learning_rate": settings.learning_rate,
            "lr_scheduler_type": settings.schedule,
            "weight_decay": settings.weight_decay,
            "max_grad_norm": settings.max_grad_norm,
            "seed": self.recipe.seed,
            "use_cpu": runtime.device == "cpu",
            "bf16": runtime.precision == "bf16",
            "activation_checkpointing": runtime.device == "cuda",
            "dataloader_pin_memory": False,
            "pad_to_multiple_of": None,
            "save_steps": self.job.save_every,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
            "report_to": self.job.report_to or "none",
            "run_name": str(self.job.label),
        }

    def sampling_arguments(self) -> dict[str, Any]:
        """For the trainers that would sample by themselves."""
        settings = self.recipe.settings
        assert isinstance(settings, SamplingSettings)
        plain = {"top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0, "shuffle_dataset": False}
        return (
            self.arguments() | plain | {"temperature": settings.temperature, "max_completion_length": self.most_sampled}
        )

    def _micro_batch(self, rows: int) -> int:
        most = max(1, int(STOCK_BUDGETS * token_budget(self.model) / self.longest))
        return max(size for size in range(1, most + 1) if rows % size == 0)

    def prompts(self) -> Dataset:
        """The data of a trainer that samples. A prompt is the index of its example."""
        return Dataset.from_dict({"prompt": [str(index) for index in self.order]})

    def build(self, trainer_class: type, patience: int = 1, **arguments: Any) -> Any:
        watch = Watch(
            folder=self.job.folder,
            on_tree=self.on_tree,
            prompts=self.planned(),
            patience=patience,
            rendered=self.rendered(),
            notes=self.notes,
            on_step=self.report,
        )
        # Where transformers' loggers write, if the pipeline asks for any.
        os.environ.update(TENSORBOARD_LOGGING_DIR=str(self.job.folder / "tensorboard"), WANDB_DIR=str(self.job.folder))
        trainer = trainer_class(
            model=self.model,
            processing_class=self.renderer.tokenizer,
            callbacks=[Resumable(self.job.folder)],
            watch=watch,
            training=self,
            **arguments,
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def train(self, trainer: Any) -> Outputs:
        checkpoint, done = last_good(self.job.folder, self.progress)
        self.progress.advance("step", done, self.recipe.settings.steps)
        with interruption.deferred():
            try:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            except ServerFailed:  # It comes before the step's first backward pass, so the last step's state is whole.
                if trainer.state.global_step > done:
                    trainer._save_checkpoint(trainer.model, None)
                    trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
                raise
        return self.outputs(trainer.event_log.steps, done)
