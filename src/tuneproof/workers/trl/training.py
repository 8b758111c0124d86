"""Runs a training stage on trl. Each method's `run(stage, progress)` is `train` with its trainer's class."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback, set_seed

from tuneproof.errors import Interrupted
from tuneproof.methods.spec import SamplingSettings
from tuneproof.runtime.budgets import REPLAYED_TREES
from tuneproof.runtime.vllm_memory import Workload
from tuneproof.stages.placement import VllmNeeds
from tuneproof.stages.stage import TrainStage
from tuneproof.storage import CHECKPOINTS
from tuneproof.tasks.contract import Environment
from tuneproof.workers import interruption
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.budget import budgets, can_start_checkpointing, halve_budget, release_memory, token_budget
from tuneproof.workers.models.loading import DTYPES, context_length, load_base, save_adapter
from tuneproof.workers.models.log_probs import take_probe
from tuneproof.workers.rollouts.collector import Rollout, RolloutCollector
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.rollouts.rewards import WeightedReward, open_reward
from tuneproof.workers.sampling.client import ServerFailed
from tuneproof.workers.sampling.samplers import LocalSampler, Sampler, decode_plainly
from tuneproof.workers.sampling.vllm_sampler import VllmSampler
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.applicability import tree_obstacle
from tuneproof.workers.token_tree.decoding import decode_on_tree
from tuneproof.workers.training.adapters import with_starting_adapter
from tuneproof.workers.training.checkpoints import last_good, seal, step_seed
from tuneproof.workers.training.plan import TrainingPlan
from tuneproof.workers.training.schedules import scheduler_of
from tuneproof.workers.training.validation import train_and_validate
from tuneproof.workers.trl.recorder import EvidenceRecorder

BUDGETS_PER_MICRO_BATCH = 1.5
"""One of trl's own micro-batches holds this many token budgets of padded tokens."""


class MicroBatchTooLarge(Exception):
    """One of trl's own passes ran out of memory, and the next trainer's will need less."""


def train(stage: TrainStage, progress: Reporter, trainer_class: Callable[["TrlTraining"], Any]) -> Outputs:
    """Train from the last good checkpoint, or from the start, and leave the adapter and its evidence.

    vLLM starts at most once, and then serves every attempt and the validation.
    """
    VllmSampler.close()
    try:
        return train_and_validate(stage, progress, partial(_take_all_steps, stage, progress, trainer_class))
    finally:
        VllmSampler.close()


def _take_all_steps(stage: TrainStage, progress: Reporter, trainer_class: Callable[["TrlTraining"], Any]) -> Outputs:
    with open_reward(stage) as reward, environment_for(stage) as environment:

        def attempt() -> Outputs:
            training = TrlTraining(stage, progress, environment, reward)
            trainer = trainer_class(training)
            checkpoint, done = last_good(stage, progress)
            progress.advance("step", done, stage.recipe.settings.steps)
            if training.has_separate_sampler:  # It starts once all models are loaded, and resets the random state.
                _ = training.sampler
            with interruption.deferred():
                try:
                    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
                except ServerFailed:  # It comes before a step's first backward pass, so the last step's state is whole.
                    if trainer.state.global_step > done:
                        trainer.save_checkpoint_now()
                    raise
            return training.outputs(trainer.recorder.event_log.steps, done)

        # Our forward passes retry a batch that does not fit. With trl's, the run resumes with smaller micro-batches.
        while True:
            with suppress(MicroBatchTooLarge):
                return attempt()
            release_memory()


class TrlTraining(TrainingPlan):
    """What every method's trainer is made from: the model, its sampler, the reward and trl's arguments."""

    def __init__(self, stage: TrainStage, progress: Reporter, environment: Environment, reward: WeightedReward) -> None:
        super().__init__(stage, progress, environment)
        self.reward = reward
        self.notes["fast_path"] = "on" if stage.recipe.runtime.fast_path else "off"
        base = load_base(stage.files["model"], stage.recipe.runtime, self.renderer)
        self.require_tree_support(base, "model")
        self.model = with_starting_adapter(self, base)
        self.check_loaded("parent", partial(take_probe, self.model))
        # trl 1.20 would round the adapter of a 4-bit model to bf16, which loses small updates. peft asks `base`.
        self.model.is_loaded_in_4bit = False
        self.activations = ActivationCache()
        self._micro_batch: int | None = None
        """The rows of one of trl's own micro-batches, if it runs any."""

    @property
    def on_tree(self) -> bool:
        return self.notes["fast_path"] == "on"

    @property
    def replaces_forward_pass(self) -> bool:
        """Whether our forward passes replace trl's, which would also encode an image again for each of its samples."""
        return self.on_tree or self.recipe.runtime.vision

    def require_tree_support(self, model: Any, role: str) -> None:
        """Turn the fast path off, and say so, if the tree would be wrong for `model`."""
        if self.on_tree and (obstacle := tree_obstacle(model, self.recipe.runtime.vision)):
            self.notes["fast_path"] = f"off, because of the {role}: {obstacle}"
            self.progress.say(f"the fast path is {self.notes['fast_path']}")

    @property
    def has_separate_sampler(self) -> bool:
        return self.recipe.runtime.sampler == "vllm"

    @cached_property
    def sampler(self) -> Sampler:
        if self.has_separate_sampler:
            # An environment's answers are given as much room as the model's turns.
            tokens = self.longest + 2 * (self.most_sampled - (self.recipe.max_new_tokens or 0))
            rows, context = self.recipe.settings.batch_size * self.group_size, context_length(self.config)
            work = Workload(rows, int(min(tokens, context)), trains=True, validates=bool(self.recipe.validation))
            # The task's other models are loaded by now, and vLLM sees what they take.
            needs = VllmNeeds(has_constraint=self.stage.placement.vllm_needs.has_constraint)
            with self._saved_for_vllm() as adapter:
                model = self.stage.files["model"]
                return VllmSampler.running or VllmSampler(model, self.recipe.runtime, work, adapter, needs)
        if self.on_tree:
            return LocalSampler(self.model, partial(decode_on_tree, activations=self.activations))
        return LocalSampler(self.model, partial(decode_plainly, shares_prompts=self.recipe.runtime.fast_path))

    @cached_property
    def collector(self) -> RolloutCollector:
        return self.collector_with(self.sampler)

    @contextmanager
    def _saved_for_vllm(self) -> Iterator[Path]:
        """vLLM reads an adapter only from files. They go to a local disk, rounded as vLLM would round them."""
        with TemporaryDirectory(prefix="tuneproof-") as scratch:
            save_adapter(self.model, folder := Path(scratch, "adapter"), DTYPES[self.recipe.runtime.precision])
            yield folder

    def sample(self, indices: list[int], done: int, width: int = 1, draw: int = 0) -> list[Rollout]:
        """Return rollouts of the adapter as it is now. On the tree, their activations are kept for the loss."""
        if not draw:  # A step's later draws have the same weights, so what its first one cached stays right.
            self.activations.clear(capacity=REPLAYED_TREES * budgets(self.model).tree)
        with ExitStack() as stack:
            if isinstance(self.sampler, VllmSampler):
                stack.enter_context(self.sampler.awake())
                self.sampler.use(stack.enter_context(self._saved_for_vllm()))
            rollouts = self.collect_rollouts(self.collector, indices, done, width, draw)
        self.activations.stop_recording()
        return rollouts

    def prompts(self) -> Dataset:
        """Return the data of a trainer that samples. A prompt is its example's index, so trl never renders one."""
        return Dataset.from_dict({"prompt": [str(index) for index in self.order]})

    def arguments(self, as_one_batch: bool = False) -> dict[str, Any]:
        """Return arguments for any of trl's configs. All that shapes the result is set, whatever trl's default."""
        settings, runtime = self.recipe.settings, self.recipe.runtime
        rows = micro_batch = settings.batch_size * self.group_size
        if not (as_one_batch or self.replaces_forward_pass):
            micro_batch = self._micro_batch = self._rows_within_budget()
        scheduler, of_the_scheduler = scheduler_of(settings.schedule, settings.steps, settings.warmup_steps)
        return {
            "output_dir": str(self.stage.folder / CHECKPOINTS),
            "max_steps": settings.steps,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": rows // micro_batch,
            "learning_rate": settings.learning_rate,
            "lr_scheduler_type": scheduler,
            "lr_scheduler_kwargs": of_the_scheduler,
            "warmup_steps": settings.warmup_steps,
            "weight_decay": settings.weight_decay,
            "max_grad_norm": settings.max_grad_norm,
            "seed": self.recipe.seed,
            "use_cpu": runtime.device == "cpu",
            "bf16": runtime.precision == "bf16",
            "activation_checkpointing": False,  # Until `checkpoint_if_needed` turns it on.
            "dataloader_pin_memory": False,
            "pad_to_multiple_of": None,
            "save_steps": self.stage.save_every,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
            "report_to": self.stage.report_to or "none",
            "run_name": str(self.stage.label),
        }

    def _rows_within_budget(self) -> int:
        rows = self.recipe.settings.batch_size * self.group_size
        most = max(1, int(BUDGETS_PER_MICRO_BATCH * token_budget(self.model) / self.longest))
        return max(size for size in range(1, most + 1) if rows % size == 0)

    def shrink_micro_batches(self) -> bool:
        """After a step ran out of memory, halve the budget until trl's passes need less. Return whether they do."""
        if not self._micro_batch or (self.has_separate_sampler and not VllmSampler.running):
            return False  # trl runs no passes of its own, or it was vLLM that failed.
        device = self.recipe.runtime.device
        if can_start_checkpointing(self.model):
            return halve_budget(device)
        while self._micro_batch > 1 and halve_budget(device):
            if self._rows_within_budget() < self._micro_batch:
                return True
        return False

    def sampling_arguments(self) -> dict[str, Any]:
        """Return the arguments for a trainer of trl's that would sample by itself."""
        settings = self.recipe.settings
        assert isinstance(settings, SamplingSettings)
        sampling = {"temperature": settings.temperature, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
        return self.arguments() | sampling | {"max_completion_length": self.most_sampled, "shuffle_dataset": False}


class StageCallback(TrainerCallback):
    """Seeds and reports each step, stops a run that has no signal, and saves snapshots and checkpoints."""

    def __init__(self, training: TrlTraining, recorder: EvidenceRecorder) -> None:
        self.training, self.recorder = training, recorder

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The random state is a function of the step, so a resumed run draws what an uninterrupted one would.
        set_seed(step_seed(args.seed, state.global_step))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.training.after_step(self.recorder.event_log):
            self.recorder.stopped_early = control.should_training_stop = True
        if control.should_training_stop:
            control.should_save = self.training.stage.keeps_checkpoint and not self.recorder.stopped_early
        elif interruption.is_requested():
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = self.training.stage.folder
        seal(folder, folder / CHECKPOINTS / f"checkpoint-{state.global_step}", state.global_step)
        if interruption.is_requested() and not control.should_training_stop:
            raise Interrupted
