"""The eval stage: a greedy episode for every held-out item, samples for pass@k if asked, and their grades."""

import json
from collections.abc import Sequence
from itertools import count, groupby
from typing import Any

from tuneproof.data.example import Example, read_examples
from tuneproof.errors import InputError
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import EvalRecipe
from tuneproof.stages.scores import COMPLETIONS, SCORES, Scores
from tuneproof.storage import write_atomically
from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts import grading
from tuneproof.workers.rollouts.collector import Rollout, RolloutCollector
from tuneproof.workers.rollouts.engine import collector_for, engine_for
from tuneproof.workers.rollouts.environments import environment_for


def run(job: Job[EvalRecipe], progress: Reporter) -> Outputs:
    try:
        return _evaluate(job, progress)
    except InputError as error:
        if not job.runs_a_teacher or job.server:
            raise
        # A local teacher that cannot do the task itself may teach all the same, from the student's ids.
        progress.say(f"warning: the teacher gets no score of its own: {error}")
        return Outputs([])


def _evaluate(job: Job[EvalRecipe], progress: Reporter) -> Outputs:
    recipe = job.recipe
    examples = list(read_examples(job.inputs["data"]))
    engine = engine_for(job)
    probing = {}
    with environment_for(job) as environment:
        collector = collector_for(job, engine, environment)
        groups = [[rollout.episode for rollout in group] for group in roll_out(job, collector, examples, progress)]
        if recipe.prompting.target:
            probing["greedy"] = grading.probing(examples, [group[:1] for group in groups])
        if tree := recipe.tree:
            prompts = [_prompt(job, collector, example) for example in examples]
            leaves = collector.collect(prompts, [tree.temperature] * len(prompts), StepInfo(), width=tree.width)
            trees = [[leaf.episode for leaf in group] for _, group in groupby(leaves, lambda leaf: leaf.lineage[0])]
            probing["tree"] = grading.probing(examples, trees)
    grades = grading.grade(job, groups)

    greedy = [group[0] for group in groups]
    greedy_grades = [group[0] for group in grades]
    greedy_values = [score.value or 0.0 for score in greedy_grades]
    sampled_values = [[score.value or 0.0 for score in group[1:]] for group in grades]
    write_atomically(job.folder / COMPLETIONS, "".join(map(_completion_line, greedy, greedy_grades)))
    scores = Scores(
        adapter=engine.reload.adapter if engine.reload else None,
        items=grading.by_prompt(examples, greedy_values),
        classes=grading.by_class(examples, greedy_values) if recipe.per_class else {},
        truncated=grading.rate(examples, [episode.ending != "finished" for episode in greedy]),
        unparsed=grading.unparsed(recipe.grader, greedy),
        timed_out=grading.rate(examples, [score.timed_out for score in greedy_grades]),
        pass_at={
            k: grading.rate(examples, [grading.pass_at(values, k) for values in sampled_values])
            for k in (recipe.pass_at.k if recipe.pass_at else ())
        },
        probing=probing,
    )
    scores.write(job.folder / SCORES)
    late = f"; {scores.timed_out:.1%} ran out of time" if scores.timed_out else ""
    progress.say(f"score {scores.mean:.1%} on {len(scores.items)} items{late}")
    return Outputs([SCORES, COMPLETIONS])


def roll_out(
    job: Job[EvalRecipe], collector: RolloutCollector, examples: Sequence[Example], progress: Reporter
) -> list[list[Rollout]]:
    """Return a group for each example: its greedy rollout, and then its samples for pass@k."""
    temperatures = [0.0]
    if pass_at := job.recipe.pass_at:
        temperatures += [pass_at.temperature] * max(pass_at.k)
    prompts = [_prompt(job, collector, example) for example in examples]
    done, total = count(1), len(prompts) * len(temperatures) * collector.max_turns
    progress.advance("completion", 0, total)
    rollouts = collector.collect(
        [prompt for prompt in prompts for _ in temperatures],
        temperatures * len(prompts),
        StepInfo(),
        on_turn=lambda: progress.advance("completion", next(done), total),
    )
    return [rollouts[start : start + len(temperatures)] for start in range(0, len(rollouts), len(temperatures))]


def _prompt(job: Job[EvalRecipe], collector: RolloutCollector, example: Example) -> tuple[Example, TokenRow]:
    row = collector.prompt_builder.prompt(example)
    if not collector.has_room_after(row):
        raise InputError(
            f"tasks.{job.label.task}: the held-out prompt at {example.place} has {len(row.ids)} tokens, and with "
            f"{job.recipe.max_new_tokens} new ones passes the model's {collector.sampler.context}. "
            "Shorten it, or lower `max_new_tokens`."
        )
    return example, row


def _completion_line(episode: Episode, score: Score) -> str:
    line: dict[str, Any] = {"prompt": episode.example.prompt, "answer": episode.example.answer}
    line |= {"completion": episode.reply, "score": score.value}
    if episode.turns[0].tool_calls or len(episode.turns) > 1:
        line["turns"] = [turn.as_chat() for turn in episode.turns]
    if episode.exchanges:
        line["exchanges"] = [exchange._asdict() for exchange in episode.exchanges]
    return json.dumps(line, ensure_ascii=False) + "\n"
