"""Runs one side of a comparison for __main__.py. Its arguments are JOB SETTINGS, and `null` settings mean tuneproof.

For each line on standard input it does one step, and answers with a line of JSON.
"""

import gc
import json
import os
import resource
import sys
import time
from contextlib import ExitStack
from io import StringIO
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from tuneproof.data.example import read_examples
from tuneproof.stages.job import Job
from tuneproof.workers.rollouts.prompted import prompter_for
from tuneproof.workers.token_tree.tree import TokenTree
from tuneproof.workers.trl.rows import labelled_rows, sampled_rows


class Meter(TrainerCallback):
    """This counts a token once for each forward pass, and once more for each backward pass."""

    def __init__(self, answers: Any, models: list[Any]) -> None:
        self.answers, self.models = answers, models
        for model in models:
            model.get_input_embeddings().register_forward_hook(self._count)
        layers = [
            layer for name, layer in models[0].named_modules() if type(layer) is torch.nn.Linear and "lora" not in name
        ]
        self.head = models[0].get_output_embeddings().weight.numel()
        self.body = sum(layer.weight.numel() for layer in layers) - self.head
        self.computed = self.needed = self.predictions = 0
        self.replies: list[list[int]] = []

    def _count(self, layer: Any, ids: Any, output: Any) -> None:
        self.computed += ids[0].numel() * (1 + torch.is_grad_enabled())

    def need(self, rows: list[tuple[list[int], int]], passes: int) -> None:
        """Each row is a sequence and the length of its prompt. The least work has each distinct prefix once."""
        tree = TokenTree([ids[:-1] for ids, _ in rows])
        predicting = {node for path, (_, start) in zip(tree.paths, rows, strict=True) for node in path[start - 1 :]}
        self.needed += passes * len(tree)
        self.predictions += passes * len(predicting)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if not sys.stdin.readline():
            os._exit(0)
        self.computed = self.needed = self.predictions = 0
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            memory = torch.cuda.max_memory_allocated()
        seconds = time.perf_counter() - self.started
        self.settle()
        flops = 2 * (self.needed * self.body + self.predictions * self.head)
        answer = {
            "seconds": seconds,
            "memory": memory,
            "computed": self.computed,
            "needed": self.needed,
            "flops": flops,
            "replies": self.replies,
        }
        print(json.dumps(answer), file=self.answers, flush=True)

    def settle(self) -> None:
        """Work out what was needed, after the clock has stopped."""


def time_training(trainer: Any, method: str, answers: Any, is_ours: bool) -> None:
    teachers = list(getattr(trainer, "teacher_models", {}).values())
    meter, samples, batches = Meter(answers, [trainer.model, *teachers]), [], []

    def record(name: str, results: list[Any]) -> None:
        original = getattr(trainer, name)

        def recording(*args: Any) -> Any:
            results.append(original(*args))
            return results[-1]

        setattr(trainer, name, recording)

    def settle() -> None:
        for prompts, completions, *_ in samples:
            meter.need([(p + c, len(p)) for p, c in zip(prompts, completions, strict=True)], 1)
        rows = [
            (row.ids[: row.scored[-1] + 1], row.start)
            for batch in batches
            for row in (labelled_rows if method == "sft" else sampled_rows)(batch)
            if row.scored and ("advantages" not in batch or abs(batch["advantages"][row.place]) > 1e-6)
        ]
        # A model that sampled these tokens has made the forward pass already.
        meter.need(rows, 1 + len(teachers) + (method == "sft"))
        if is_ours:
            meter.computed -= trainer.training.activations.replayed
            trainer.training.activations.replayed = 0
        samples.clear()
        batches.clear()

    meter.settle = settle  # type: ignore[method-assign]

    def unpacked(batch: dict[str, Any]) -> list[dict[str, Any]]:
        """Without padding, trl joins the rows into one."""
        if "position_ids" not in batch:
            return [dict(batch)]
        starts = (batch["position_ids"][0] == 0).nonzero()[1:, 0].cpu()
        parts = zip(*(batch[key].tensor_split(starts, dim=1) for key in ("input_ids", "labels")), strict=True)
        return [{"input_ids": ids, "labels": labels} for ids, labels in parts]

    if method == "sft":
        step = trainer.training_step
        trainer.training_step = lambda model, batch, *args: (
            batches.extend(unpacked(batch)),
            step(model, batch, *args),
        )[1]
    else:
        record("_generate", samples)
        record("_generate_and_score_completions", batches)
    trainer.add_callback(meter)
    trainer.train()


def time_evaluation(stage: Any, model: Any, evaluate: Any, answers: Any) -> None:
    meter, examples, prompter = Meter(answers, [model]), list(read_examples(stage.inputs["data"])), prompter_for(stage)
    meter.settle = lambda: meter.need([(p + c, len(p)) for p, c in generated], 1)  # type: ignore[method-assign]
    for items in chain([examples[::5]], repeat(examples)):
        meter.on_step_begin()
        generated = evaluate([(example, prompter.messages(example)) for example in items])
        meter.replies = [completion for _, completion in sorted(generated)]
        meter.on_step_end()


def our_trainer(stage: Any, stack: ExitStack) -> Any:
    from tuneproof.tasks.contract import Environment
    from tuneproof.workers.progress import Progress
    from tuneproof.workers.rollouts.rewards import open_reward
    from tuneproof.workers.trl.grpo import TreeGRPOTrainer
    from tuneproof.workers.trl.opd import TreeDistillationTrainer
    from tuneproof.workers.trl.sft import TreeSFTTrainer
    from tuneproof.workers.trl.training import TrlTraining

    training = TrlTraining(stage, Progress(stage, StringIO()), Environment(), stack.enter_context(open_reward(stage)))
    assert training.on_tree, training.notes  # A fallback would be timed unnoticed.
    trainers = {"sft": TreeSFTTrainer, "grpo": TreeGRPOTrainer, "opd": TreeDistillationTrainer}
    return trainers[stage.recipe.settings.method](training)


def our_evaluator(stage: Any) -> tuple[Any, Any]:
    from tuneproof.tasks.contract import Environment
    from tuneproof.workers.rollouts.engine import LocalEngine, collector_for
    from tuneproof.workers.stages.evaluate import roll_out

    engine = LocalEngine(stage.files["model"], stage.recipe.runtime, stage.inputs.get("subject"))

    def evaluate(items: list[Any]) -> list[tuple[list[int], list[int]]]:
        collector = collector_for(stage, engine, Environment())
        prompts = [(example, collector.prompt(example, messages, "")) for example, messages in items]
        return [(greedy.row.prompt, greedy.episode.ids) for (greedy,) in roll_out(collector, prompts, [0.0])]

    return engine.sampler.model, evaluate


def main(stage: Any, settings: dict[str, Any] | None) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.set_threshold(100_000, 20, 100)  # As in a worker, and for both sides.
    import stock

    with ExitStack() as stack:
        if stage.recipe.kind == "eval":
            model, evaluate = stock.evaluator(stage, **settings) if settings else our_evaluator(stage)
            time_evaluation(stage, model, evaluate, answers)
        else:
            trainer = stock.trainer(stage, **settings) if settings else our_trainer(stage, stack)
            time_training(trainer, stage.recipe.settings.method, answers, is_ours=not settings)


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])).stages[0], json.loads(sys.argv[2]))
