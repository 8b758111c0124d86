"""The eval stage: a greedy episode for every held-out item, samples for pass@k if asked, and their grades."""

import json
from collections.abc import Sequence
from itertools import count, groupby

from tuneproof.data.example import Example, read_examples
from tuneproof.errors import InputError
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import EvalRecipe, Tree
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
        if not job.is_a_teachers or job.server:
            raise
        # Given the student's ids, it may teach all the same.
        progress.say(f"warning: the teacher gets no score of its own: {error}")
        return Outputs([])


def _evaluate(job: Job[EvalRecipe], progress: Reporter) -> Outputs:
    recipe, examples, engine = job.recipe, list(read_examples(job.inputs["data"])), engine_for(job)
    with environment_for(job) as world:
        collector = collector_for(job, engine, world)
        episodes = [[rollout.episode for rollout in own] for own in play(job, collector, examples, progress)]
        played = {"greedy": [own[:1] for own in episodes]} if recipe.prompting.target else {}
        played |= {"tree": _trees(job, collector, examples, recipe.tree)} if recipe.tree else {}
    grades = grading.grade(job, episodes)

    greedy, firsts = [own[0] for own in episodes], [own[0] for own in grades]
    values = [[score.value or 0.0 for score in own] for own in grades]
    write_atomically(job.folder / COMPLETIONS, "".join(map(_line, greedy, firsts)))
    scores = Scores(
        adapter=engine.reload.adapter if engine.reload else None,
        items=grading.by_prompt(examples, [own[0] for own in values]),
        classes=grading.by_class(examples, [own[0] for own in values]) if recipe.per_class else {},
        truncated=grading.rate(examples, [episode.ending != "finished" for episode in greedy]),
        unparsed=grading.unparsed(recipe.grader, greedy),
        timed_out=grading.rate(examples, [score.timed_out for score in firsts]),
        pass_at={
            k: grading.rate(examples, [grading.pass_at(own[1:], k) for own in values])
            for k in (recipe.pass_at.k if recipe.pass_at else ())
        },
        probing={kind: grading.probing(examples, own) for kind, own in played.items()},
    )
    scores.write(job.folder / SCORES)
    late = f"; {scores.timed_out:.1%} ran out of time" if scores.timed_out else ""
    progress.say(f"score {scores.mean:.1%} on {len(scores.items)} items{late}")
    return Outputs([SCORES, COMPLETIONS])


def play(
    job: Job[EvalRecipe], collector: RolloutCollector, examples: Sequence[Example], progress: Reporter
) -> list[list[Rollout]]:
    """For each example, the greedy episode and then its samples."""
    recipe, turns = job.recipe, count(1)
    temperatures = [0.0, *([recipe.pass_at.temperature] * max(recipe.pass_at.k) if recipe.pass_at else [])]
    total = len(examples) * len(temperatures) * recipe.decoding.max_turns
    prompts = [(example, _prompt(job, collector, example)) for example in examples]
    progress.advance("completion", 0, total)
    rollouts = collector.collect(
        [prompt for prompt in prompts for _ in temperatures],
        temperatures * len(prompts),
        StepInfo(),
        lambda: progress.advance("completion", next(turns), total),
    )
    return [rollouts[start : start + len(temperatures)] for start in range(0, len(rollouts), len(temperatures))]


def _trees(
    job: Job[EvalRecipe], collector: RolloutCollector, examples: Sequence[Example], tree: Tree
) -> list[list[Episode]]:
    prompts = [(example, _prompt(job, collector, example)) for example in examples]
    leaves = collector.collect(prompts, [tree.temperature] * len(prompts), StepInfo(), width=tree.width)
    return [[leaf.episode for leaf in own] for _, own in groupby(leaves, lambda leaf: leaf.lineage[0])]


def _prompt(job: Job[EvalRecipe], collector: RolloutCollector, example: Example) -> TokenRow:
    row, new_tokens = collector.prompt_builder.prompt(example), job.recipe.max_new_tokens
    if len(row.ids) + new_tokens > (limit := collector.sampler.context):
        raise InputError(
            f"tasks.{job.label.task}: the held-out prompt at {example.place} has {len(row.ids)} tokens, and with "
            f"{new_tokens} new ones passes the model's {limit}. Shorten it, or lower `max_new_tokens`."
        )
    return row


def _line(episode: Episode, score: Score) -> str:
    example = episode.example
    line = {"prompt": example.prompt, "answer": example.answer, "completion": episode.reply, "score": score.value}
    turns = (
        {"turns": [turn.as_chat() for turn in episode.turns]}
        if episode.turns[0].tool_calls or episode.turns[1:]
        else {}
    )
    exchanges = {"exchanges": [one._asdict() for one in episode.exchanges]} if episode.exchanges else {}
    return json.dumps(line | turns | exchanges, ensure_ascii=False) + "\n"
