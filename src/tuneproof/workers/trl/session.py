"""What every method's training shares: the model, the data's order, trl's common arguments, and the run itself."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from statistics import fmean
from typing import Any

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn import Linear
from transformers import PrinterCallback, set_seed
from transformers.pytorch_utils import Conv1D

from tuneproof.errors import InputError, suggest
from tuneproof.proof.evidence import ADAPTER, EVENTS, EVIDENCE, ROLLOUTS, START, Step, prompts_digest
from tuneproof.recipe.recipes import HubModel, TrainRecipe
from tuneproof.recipe.settings import Sampling, Sft
from tuneproof.recipe.stage import Job
from tuneproof.tasks.contract import World
from tuneproof.tasks.example import Example, read_examples
from tuneproof.tasks.user.world import open_world
from tuneproof.workers import interruption
from tuneproof.workers.budget import token_budget, within_memory
from tuneproof.workers.fast.applicability import tree_obstacle
from tuneproof.workers.fast.decoding import decode_on_tree
from tuneproof.workers.fast.tape import Tape
from tuneproof.workers.models import context_length, load_adapter, load_base
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.plain import decode_plainly
from tuneproof.workers.playing import Player, Script
from tuneproof.workers.rendering import Renderer
from tuneproof.workers.reporter import Reporter
from tuneproof.workers.rows import Row
from tuneproof.workers.schedule import schedule
from tuneproof.workers.trl.checkpoints import CHECKPOINTS, Resumable, last_good
from tuneproof.workers.trl.witness import Watch

STOCK_BUDGETS = 1.5
"""Padded tokens in one of trl's own micro-batches, in token budgets."""
EXAMPLE = "example"
"""In a batch, the index of each row's example."""


def train(job: Job[TrainRecipe], progress: Reporter, build: Callable[["Session"], Any]) -> Outputs:
    """Our own passes retry a batch that does not fit. With trl's, the run resumes with a smaller micro-batch."""
    with open_world(job.world(), job.time_limit) as world:

        def attempt() -> Outputs:
            session = Session(job, progress, world)
            return session.train(build(session))

        return within_memory(job.recipe.runtime.device, attempt)


class Session:
    def __init__(self, job: Job[TrainRecipe], progress: Reporter, world: World) -> None:
        self.job, self.recipe, self.progress, runtime = job, job.recipe, progress, job.recipe.runtime
        self.renderer = Renderer.load(job.files["model"], runtime.vision)
        self.script = Script(self.renderer, self.recipe.prompting, world, job.inputs["data"])
        self.examples = read_examples(job.inputs["data"])
        self.notes = {"fast_path": "on" if runtime.fast_path else "off"}
        base = load_base(job.files["model"], runtime, self.renderer)
        self.require_tree_support(base, "model")
        self.tape = Tape()
        self.rows: dict[int, Row] = {}
        """By example, its prompt, or for SFT its whole lesson."""
        self.order = self._schedule(context_length(base))
        self.model = self._with_adapter(base)

    @property
    def on_tree(self) -> bool:
        return self.notes["fast_path"] == "on"

    @property
    def has_own_passes(self) -> bool:
        """trl's forward pass would encode an image again for each of its samples."""
        return self.on_tree or self.recipe.runtime.vision

    @cached_property
    def player(self) -> Player:
        assert self.recipe.decoding and self.recipe.max_new_tokens
        decode = partial(decode_on_tree, tape=self.tape) if self.on_tree else decode_plainly
        return Player(self.model, decode, self.script, self.recipe.decoding, self.recipe.max_new_tokens)

    def require_tree_support(self, model: Any, role: str) -> None:
        """Falls back to stock trl, and says so, if the tree would be wrong for `model`."""
        if self.on_tree and (obstacle := tree_obstacle(model, self.recipe.runtime.vision)):
            self.notes["fast_path"] = f"off, because of the {role}: {obstacle}"
            self.progress.say(f"the fast path is {self.notes['fast_path']}")

    def _schedule(self, context: float) -> list[int]:
        def fits(index: int) -> bool:
            example = self.examples[index]
            row = (
                self.script.lesson(example, settings.all_turns)
                if isinstance(settings, Sft)
                else self.script.prompt(example)
            )
            self.rows[index] = row
            return len(row.ids) + (self.recipe.max_new_tokens or 0) <= context

        settings = self.recipe.settings
        order, too_long = schedule(len(self.examples), settings.steps * settings.batch_size, self.recipe.seed, fits)
        if not order:
            raise InputError(
                f"tasks.{self.job.label.task}: no training example fits the model's {context} tokens with its reply. "
                "Shorten the examples, or lower `max_new_tokens`."
            )
        if too_long:
            self.notes["rows_too_long"] = str(too_long)
            self.progress.say(f"left out {too_long} examples that do not fit the model's {context} tokens")
        return order

    def _with_adapter(self, base: Any) -> Any:
        if parent := self.job.inputs.get("parent"):
            return load_adapter(base, parent / ADAPTER, trainable=True)
        lora, origin = self.recipe.lora, self.recipe.model
        modules = self._target_modules(base)
        set_seed(self.recipe.seed)
        config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=modules, task_type="CAUSAL_LM")
        model = get_peft_model(base, config)
        if isinstance(origin, HubModel):  # So that the adapter finds its base on any machine.
            model.active_peft_config.base_model_name_or_path = origin.id
            model.active_peft_config.revision = origin.commit
        return model

    def _target_modules(self, base: Any) -> str | list[str]:
        """Layers of the text decoder only: no text passes through a vision tower, so its LoRA could never move."""
        inside, head = set(base.get_decoder().modules()), base.get_output_embeddings()
        linear = {
            name: layer
            for name, layer in base.named_modules()
            if isinstance(layer, Linear | Conv1D) and layer is not head
        }
        own, asked = [name for name, layer in linear.items() if layer in inside], self.recipe.lora.modules
        for wanted in asked or ():
            if not any(f".{name}".endswith(f".{wanted}") for name in own):
                remedy = suggest(wanted, {name.rpartition(".")[2] for name in own})
                raise InputError(
                    f"runs.{self.job.label.run}.lora_modules: the decoder has no linear layer {wanted!r}. {remedy}"
                )
        if len(own) == len(linear):
            return list(asked) if asked else "all-linear"
        return [name for name in own if not asked or any(name.endswith(f".{wanted}") for wanted in asked)]

    def arguments(self, rows_per_prompt: int = 1) -> dict[str, Any]:
        """For any of trl's config classes. Everything that shapes the result is set, whatever trl's default."""
        settings, runtime = self.recipe.settings, self.recipe.runtime
        rows = settings.batch_size * rows_per_prompt
        micro = rows if self.has_own_passes else self._micro_batch(rows)
        arguments = {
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
            "shuffle_dataset": False,
            "pad_to_multiple_of": None,
            "save_steps": self.job.save_every,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
            "report_to": self.job.report_to or "none",
            "run_name": str(self.job.label),
        }
        if isinstance(settings, Sampling):
            sampling = {"temperature": settings.temperature, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
            self.notes["sampling"] = ", ".join(f"{name} {value:g}" for name, value in sampling.items())
            # trl takes this for the constant of Dr. GRPO: the most tokens that one episode can sample.
            arguments |= {**sampling, "max_completion_length": self.player.rules.max_new_tokens * self.player.max_turns}
        return arguments

    def _micro_batch(self, rows: int) -> int:
        longest = max(len(self.rows[index].ids) for index in self.order) + (self.recipe.max_new_tokens or 0)
        most = max(1, int(STOCK_BUDGETS * token_budget(self.model) / longest))
        return max(size for size in range(1, most + 1) if rows % size == 0)

    def prompts(self) -> Dataset:
        """The data of a trainer that samples. A prompt is the index of its example."""
        return Dataset.from_dict({"prompt": [str(index) for index in self.order]})

    def build(self, trainer_class: type, patience: int = 1, rows_per_prompt: int = 1, **arguments: Any) -> Any:
        size = self.recipe.settings.batch_size
        batches = [self.order[start : start + size] * rows_per_prompt for start in range(0, len(self.order), size)]
        watch = Watch(
            folder=self.job.folder,
            on_tree=self.on_tree,
            prompts=[prompts_digest(self.rows[index].prompt for index in batch) for batch in batches],
            patience=patience,
            rendered=self._rendered(self.examples[self.order[0]]),
            notes=self.notes,
            on_step=self._report,
        )
        # Where transformers' loggers write, if the pipeline asks for any.
        os.environ.update(TENSORBOARD_LOGGING_DIR=str(self.job.folder / "tensorboard"), WANDB_DIR=str(self.job.folder))
        trainer = trainer_class(
            model=self.model,
            processing_class=self.renderer.tokenizer,
            callbacks=[Resumable(self.job.folder)],
            watch=watch,
            session=self,
            **arguments,
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def _rendered(self, example: Example) -> dict[str, Any]:
        """The probe's fields that let the evaluator show that it renders a prompt as the trainer does."""
        renderer, tools = self.script.renderer, list(self.script.tools(example))
        ids = renderer.prompt(example.messages, tools)
        return {"messages": list(example.messages), "tools": tools, "thinking": renderer.thinking, "prompt_ids": ids}

    def train(self, trainer: Any) -> Outputs:
        checkpoint, done = last_good(self.job.folder, self.progress)
        self.progress.advance("step", done, self.recipe.settings.steps)
        with interruption.deferred():
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        steps = trainer.journal.steps
        if len(steps) < self.recipe.settings.steps:
            self.progress.say(f"stopped after step {len(steps)} of {self.recipe.settings.steps}")
        files = [ADAPTER, START, EVIDENCE, EVENTS, ROLLOUTS]
        return Outputs(files, earlier_seconds=sum(step.seconds for step in steps[:done]))

    def _report(self, step: Step) -> None:
        values = (
            {"reward": fmean(step.rewards), **{f"({name})": mean for name, mean in step.components.items()}}
            if step.rewards
            else {"loss": step.loss}
        )
        self.progress.advance("step", step.step, self.recipe.settings.steps, **values)
