"""The eval stage: a greedy episode for every held-out item, samples for pass@k if asked, and their grades.

It works through the items in batches that are saved, so it resumes after a kill or a time limit.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count, groupby
from statistics import fmean
from typing import Any

from tuneproof.data.example import Example
from tuneproof.data.references import read_prompts
from tuneproof.errors import InputError
from tuneproof.runtime.chat_templates import TemplateFault
from tuneproof.stages.recipes import Tree
from tuneproof.stages.scores import COMPLETIONS, REPRODUCTIONS, SCORES, Scores, TokensPerAnswer
from tuneproof.stages.stage import EvalStage
from tuneproof.storage import Frozen
from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.tasks.graders.built_in import LIKELIHOOD
from tuneproof.tasks.prompting import Prompter
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts import grading
from tuneproof.workers.rollouts.answering import AnyEngine, any_collector_for, any_engine_for
from tuneproof.workers.rollouts.batches import SavedBatches, prompts_per_batch
from tuneproof.workers.rollouts.classifying import classify
from tuneproof.workers.rollouts.collector import Collector, Played, RolloutCollector
from tuneproof.workers.rollouts.engine import Engine
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.rollouts.likelihood import likeliest_letters, option_rows
from tuneproof.workers.rollouts.prompted import prompter_for

ITEMS_PER_BATCH_OF_OPTIONS = 64
Prompt = tuple[Example, Any]
"""An example with what the collector made of it."""


class GradedBatch(Frozen):
    greedy: list[Episode]
    grades: list[list[Score]]
    """For each prompt, these are the grades of its greedy episode and then of its samples for pass@k."""
    tokens: list[tuple[int, int] | None]
    """For each prompt, these count the tokens that the model read and wrote for its greedy answer, if known."""


class TreeBatch(Frozen):
    best_leaves: list[Episode]
    """For each prompt, this is the leaf of its tree that succeeded first, or any leaf if none did."""


class PromptTooLong(InputError):
    """A held-out prompt leaves no room for a reply in the model's context."""


def run(stage: EvalStage, progress: Reporter) -> Outputs:
    try:
        engine = any_engine_for(stage)
        return evaluate(stage, engine, engine.reload.adapter if engine.reload else None, progress)
    except (TemplateFault, PromptTooLong) as error:
        if not stage.runs_a_teacher or stage.server:
            raise
        # A local teacher that cannot do the task itself may teach all the same, from the student's ids.
        progress.say(f"warning: the teacher gets no score of its own: {error}")
        return Outputs([])


def evaluate(stage: EvalStage, engine: AnyEngine, adapter: str | None, progress: Reporter) -> Outputs:
    """Score the engine's model. `adapter` is the digest of the adapter that it has loaded."""
    recipe = stage.recipe
    left_out = set(stage.seen.items if stage.seen else ())
    held_out = read_prompts(stage.inputs["data"], recipe.prompting.pools_references)
    examples = [example for example in held_out if example.id not in left_out]
    prompter = prompter_for(stage)
    saved = SavedBatches(stage, adapter, len(examples), progress)
    leaves = []
    if recipe.grader.name == LIKELIHOOD and not recipe.grader.content:
        assert isinstance(engine, Engine)
        batches = _chosen_options(stage, engine, prompter, examples, saved, progress)
    else:
        with environment_for(stage) as environment:
            collector = any_collector_for(stage, engine, environment)
            prompts = [(example, _prompt(stage, collector, prompter, example)) for example in examples]
            batches = _graded_batches(stage, collector, prompts, saved, progress)
            leaves = _best_leaves(stage, recipe.tree, collector, prompts, saved) if recipe.tree else []

    greedy = [episode for batch in batches for episode in batch.greedy]
    grades = [group for batch in batches for group in batch.grades]
    counted = [counts for batch in batches for counts in batch.tokens if counts]
    greedy_grades = [group[0] for group in grades]
    greedy_values = [score.value or 0.0 for score in greedy_grades]
    sampled_values = [[float(grading.is_right(recipe.grader, score)) for score in group[1:]] for group in grades]
    answers = grading.read_answers(recipe.grader, greedy)
    classified, given = classify(stage, greedy, greedy_grades)
    grading.write_completions(stage.folder, greedy, greedy_values, answers, given)
    probed = {"greedy": greedy if recipe.prompting.target else [], "tree": leaves}
    scores = Scores(
        adapter=adapter,
        items=grading.by_prompt(examples, greedy_values),
        classes=grading.by_class(examples, greedy_values) if recipe.per_class else {},
        truncated=grading.rate(examples, [episode.ending != "finished" for episode in greedy]),
        unparsed=grading.rate(examples, [answer is None for answer in answers]) if answers else None,
        timed_out=grading.rate(examples, [score.timed_out for score in greedy_grades]),
        pass_at={
            k: grading.rate(examples, [grading.pass_at(values, k) for values in sampled_values])
            for k in (recipe.pass_at.k if recipe.pass_at else ())
        },
        probing={name: grading.probing(examples, episodes) for name, episodes in probed.items() if episodes},
        commonest=grading.commonest(greedy, answers),
        tokens=_mean_tokens(counted) if counted else None,
        classified=classified,
        seen=stage.seen,
    )
    scores.write(stage.folder / SCORES)
    late = f"; {scores.timed_out:.1%} ran out of time" if scores.timed_out else ""
    progress.say(f"score {scores.score:.1%} on {len(scores.items)} items{late}")
    return Outputs([SCORES, COMPLETIONS, REPRODUCTIONS], earlier_seconds=saved.earlier_seconds)


def _mean_tokens(counted: Sequence[tuple[int, int]]) -> TokensPerAnswer:
    read, written = zip(*counted, strict=True)
    return TokensPerAnswer(prompt=fmean(read), reply=fmean(written))


def _chosen_options(
    stage: EvalStage,
    engine: Engine,
    prompter: Prompter,
    examples: list[Example],
    saved: SavedBatches,
    progress: Reporter,
) -> list[GradedBatch]:
    items = []
    for example in examples:
        rows = option_rows(engine.renderer.tokenizer, prompter.bare_text(example), example.choices)
        items.append((example, rows))
        if (longest := max(len(row.ids) for row in rows)) > engine.sampler.context:
            raise _too_long(
                stage, example, f"has {longest} tokens with an option, and passes the model's {engine.sampler.context}"
            )

    def choose_and_grade(batch: range) -> GradedBatch:
        progress.advance("item", batch.start, len(items))
        chosen = zip(batch, likeliest_letters(engine.sampler.score, items[batch.start : batch.stop]), strict=True)
        greedy = [Episode.replying(examples[index], letter) for index, letter in chosen]
        tokens = [(items[index][1][0].start + sum(len(row.scored) for row in items[index][1]), 0) for index in batch]
        return GradedBatch(greedy=greedy, grades=grade([[episode] for episode in greedy]), tokens=tokens)

    with grading.open_grader(stage) as grade:
        return saved.results("graded", GradedBatch, ITEMS_PER_BATCH_OF_OPTIONS, choose_and_grade)


def _graded_batches(
    stage: EvalStage, collector: Collector, prompts: list[Prompt], saved: SavedBatches, progress: Reporter
) -> list[GradedBatch]:
    temperatures = [0.0]
    if pass_at := stage.recipe.pass_at:
        temperatures += [pass_at.temperature] * max(pass_at.k)
    turns_per_prompt = len(temperatures) * collector.max_turns
    total = len(prompts) * turns_per_prompt
    is_first = True

    def sample_and_grade(batch: range) -> GradedBatch:
        nonlocal is_first
        done = count(batch.start * turns_per_prompt + 1)
        if is_first:
            progress.advance("completion", batch.start * turns_per_prompt, total)
        is_first = False
        groups = roll_out(
            collector,
            prompts[batch.start : batch.stop],
            temperatures,
            seed=batch.start,
            on_turn=lambda: progress.advance("completion", next(done), total),
        )
        episodes = [[rollout.episode for rollout in group] for group in groups]
        tokens = [group[0].tokens for group in groups]
        return GradedBatch(greedy=[group[0] for group in episodes], grades=grade(episodes), tokens=tokens)

    with grading.open_grader(stage) as grade:
        return saved.results("graded", GradedBatch, prompts_per_batch(stage, len(temperatures)), sample_and_grade)


def roll_out(
    collector: Collector,
    prompts: Sequence[Prompt],
    temperatures: list[float],
    seed: int = 0,
    on_turn: Callable[[], None] = lambda: None,
) -> list[Sequence[Played]]:
    """Return a group for each prompt, with a rollout at each temperature."""
    repeated = [prompt for prompt in prompts for _ in temperatures]
    rollouts = collector.collect(repeated, temperatures * len(prompts), StepInfo(seed), on_turn)
    return [rollouts[start : start + len(temperatures)] for start in range(0, len(rollouts), len(temperatures))]


def _best_leaves(
    stage: EvalStage, tree: Tree, collector: Collector, prompts: list[Prompt], saved: SavedBatches
) -> list[Episode]:
    assert isinstance(collector, RolloutCollector)

    def grow(batch: range) -> TreeBatch:
        roots, temperatures = prompts[batch.start : batch.stop], [tree.temperature] * len(batch)
        leaves = collector.collect(roots, temperatures, StepInfo(batch.start), width=tree.width)
        trees = [[leaf.episode for leaf in group] for _, group in groupby(leaves, lambda leaf: leaf.lineage[0])]
        return TreeBatch(best_leaves=[min(group, key=lambda leaf: leaf.first_success or math.inf) for group in trees])

    size = prompts_per_batch(stage, tree.width**collector.max_turns)
    return [leaf for batch in saved.results("trees", TreeBatch, size, grow) for leaf in batch.best_leaves]


def _prompt(stage: EvalStage, collector: Collector, prompter: Prompter, example: Example) -> Any:
    prompt = collector.prompt(example, prompter.messages(example), prompter.prefill(example))
    if how := collector.lack_of_room(prompt):
        raise _too_long(stage, example, how)
    return prompt


def _too_long(stage: EvalStage, example: Example, how: str) -> PromptTooLong:
    where = f"runs.{stage.label.run}" if stage.recipe.prompt else f"tasks.{stage.label.task}"
    remedy = (
        "Lower `shots` or `max_new_tokens`." if "shots" in stage.inputs else "Shorten it, or lower `max_new_tokens`."
    )
    return PromptTooLong(f"{where}: the held-out prompt at {example.place} {how}. {remedy}")
