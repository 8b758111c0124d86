"""The part of `tuneproof predict` that needs the model. Its argument is the file of a `PredictOrder`.

It asks the model with the prompts, the collector and the batches of workers/stages/evaluate.py, and grades nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tuneproof.data.example import Example
from tuneproof.errors import Exit
from tuneproof.stages.handover import PredictOrder, Reply
from tuneproof.stages.stage import EvalStage
from tuneproof.tasks.contract import StepInfo
from tuneproof.tasks.graders.built_in import LIKELIHOOD
from tuneproof.tasks.prompting import Prompter
from tuneproof.workers.commands.asking import engine_here, exit_code_of
from tuneproof.workers.commands.rows import answer_rows
from tuneproof.workers.rollouts.answering import any_collector_for
from tuneproof.workers.rollouts.batches import prompts_per_batch
from tuneproof.workers.rollouts.collector import Collector
from tuneproof.workers.rollouts.engine import Engine
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.rollouts.likelihood import likeliest_letters, option_rows
from tuneproof.workers.rollouts.prompted import prompter_for
from tuneproof.workers.stages.evaluate import ITEMS_PER_BATCH_OF_OPTIONS

TOO_LONG = Reply(flaw="too long")
"""One such row is no reason to leave a whole file without replies."""


def predict(order: PredictOrder) -> None:
    stage = order.stage
    assert isinstance(stage, EvalStage)
    engine, prompter = engine_here(stage), prompter_for(stage)
    if stage.recipe.grader.name == LIKELIHOOD and not stage.recipe.grader.content:
        assert isinstance(engine, Engine)
        answer_rows(order, ITEMS_PER_BATCH_OF_OPTIONS, partial(_chosen, engine, prompter))
        return
    with environment_for(stage) as environment:
        collector = any_collector_for(stage, engine, environment)
        answer_rows(order, prompts_per_batch(stage, 1), partial(_sampled, collector, prompter))


def _sampled(
    collector: Collector, prompter: Prompter, examples: Sequence[Example], on_reply: Callable[[], None]
) -> list[Reply]:
    prompts = [collector.prompt(each, prompter.messages(each), prompter.prefill(each)) for each in examples]
    fitting = {row: (examples[row], prompt) for row, prompt in enumerate(prompts) if not collector.lack_of_room(prompt)}
    on_turn = on_reply if collector.max_turns == 1 else lambda: None
    rollouts = collector.collect(list(fitting.values()), [0.0] * len(fitting), StepInfo(), on_turn) if fitting else []
    replies = [TOO_LONG] * len(examples)
    for row, rollout in zip(fitting, rollouts, strict=True):
        episode = rollout.episode
        replies[row] = Reply(text=episode.reply, flaw=None if episode.ending == "finished" else "cut off")
    return replies


def _chosen(engine: Engine, prompter: Prompter, examples: Sequence[Example], _: Callable[[], None]) -> list[Reply]:
    """Return the letter of each example's likeliest option."""
    fitting, replies = {}, [TOO_LONG] * len(examples)
    for row, example in enumerate(examples):
        options = option_rows(engine.renderer.tokenizer, prompter.bare_text(example), example.choices)
        if not options:
            replies[row] = Reply(flaw="no prompt")
        elif all(len(option.ids) <= engine.sampler.context for option in options):
            fitting[row] = example, options
    for row, letter in zip(fitting, likeliest_letters(engine.sampler.score, list(fitting.values())), strict=True):
        replies[row] = Reply(text=letter)
    return replies


def main(order_file: str) -> Exit:
    return exit_code_of(lambda: predict(PredictOrder.read(Path(order_file))))
