"""The eval stage: a greedy completion for every held-out item, samples for pass@k if asked, and their grades."""

import json
from collections.abc import Sequence

import torch

from tuneproof.errors import InputError
from tuneproof.proof.scores import COMPLETIONS, SCORES, Scores
from tuneproof.recipe.recipes import EvalRecipe
from tuneproof.recipe.stage import Job
from tuneproof.storage import write_atomically
from tuneproof.tasks.example import Example, read_examples
from tuneproof.workers import grading
from tuneproof.workers.engine import Engine, open_engine
from tuneproof.workers.models import context_length
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter


def run(job: Job[EvalRecipe], progress: Reporter) -> Outputs:
    recipe, examples, training = job.recipe, read_examples(job.inputs["data"]), job.inputs.get("subject")
    engine = open_engine(job.files["model"], recipe.runtime, training)
    if engine.reload and engine.reload.error:
        raise RuntimeError(f"the adapter in {training} was proved, but now fails to load: {engine.reload.error}")
    prompts, samples = _prompts(job, engine, examples), max(recipe.pass_at.k) if recipe.pass_at else 0

    # For each example, the greedy completion and then its samples.
    ids: list[list[list[int]]] = [[] for _ in examples]
    progress.advance("completion", done := 0, total := len(prompts) * (1 + samples))
    torch.manual_seed(0)
    for repeats, temperature in [(1, 0.0)] + ([(samples, recipe.pass_at.temperature)] if recipe.pass_at else []):
        repeated = [prompt for prompt in prompts for _ in range(repeats)]
        for index, completion in engine.generate(repeated, recipe.max_new_tokens, temperature):
            ids[index // repeats].append(completion.ids)
            progress.advance("completion", done := done + 1, total)
    texts = [list(map(engine.renderer.text, completions)) for completions in ids]
    grades = grading.grade(job, examples, texts)

    greedy, values = [completions[0] for completions in texts], [values[0] for values in grades]
    lines = (
        {"prompt": example.prompt, "answer": example.answer, "completion": text, "score": value}
        for example, text, value in zip(examples, greedy, values, strict=True)
    )
    write_atomically(job.folder / COMPLETIONS, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
    scores = Scores(
        adapter=engine.reload.adapter if engine.reload else None,
        items=grading.by_prompt(examples, values),
        classes=grading.by_class(examples, values) if recipe.per_class else {},
        truncated=grading.rate(examples, [one[0][-1] not in engine.renderer.stop_ids for one in ids]),
        unparsed=grading.unparsed(job, examples, greedy),
        pass_at={
            k: grading.rate(examples, [grading.pass_at(values[1:], k) for values in grades])
            for k in (recipe.pass_at.k if recipe.pass_at else ())
        },
    )
    scores.write(job.folder / SCORES)
    progress.say(f"score {scores.mean:.1%} on {len(scores.items)} items")
    return Outputs([SCORES, COMPLETIONS])


def _prompts(job: Job[EvalRecipe], engine: Engine, examples: Sequence[Example]) -> list[list[int]]:
    prompts, new_tokens = [engine.renderer.prompt(example.messages) for example in examples], job.recipe.max_new_tokens
    for example, prompt in zip(examples, prompts, strict=True):
        if len(prompt) + new_tokens > (limit := context_length(engine.model)):
            raise InputError(
                f"tasks.{job.label.task}: the held-out prompt at {example.place} has {len(prompt)} tokens, and with "
                f"{new_tokens} new ones passes the model's {limit}. Shorten it, or lower `max_new_tokens`."
            )
    return prompts
