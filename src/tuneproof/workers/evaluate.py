"""The eval stage: greedy completions for every held-out item, and their grades."""

import json
from statistics import fmean

from tuneproof.errors import InputError
from tuneproof.proof.scores import COMPLETIONS, SCORES, Scores
from tuneproof.recipe.recipes import EvalRecipe
from tuneproof.recipe.stage import Job
from tuneproof.storage import write_atomically
from tuneproof.tasks.example import read_examples
from tuneproof.tasks.scoring import open_scorer
from tuneproof.workers.engine import open_engine
from tuneproof.workers.models import context_length
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter


def run(job: Job[EvalRecipe], progress: Reporter) -> Outputs:
    recipe, examples, training = job.recipe, read_examples(job.inputs["data"]), job.inputs.get("subject")
    engine = open_engine(job.files["model"], recipe.runtime, training)
    if training and engine.reload and engine.reload.error:
        raise RuntimeError(f"the adapter in {training} was proved, but now fails to load: {engine.reload.error}")
    prompts = [engine.renderer.prompt(example.messages) for example in examples]
    for example, prompt in zip(examples, prompts, strict=True):
        if len(prompt) + recipe.max_new_tokens > (limit := context_length(engine.model)):
            raise InputError(
                f"tasks.{job.label.task}: the held-out prompt at {example.place} has {len(prompt)} tokens, and with "
                f"{recipe.max_new_tokens} new ones passes the model's {limit}. Shorten it, or lower `max_new_tokens`."
            )

    ids: dict[int, list[int]] = {}
    progress.advance("item", 0, len(prompts))
    for index, completion in engine.generate(prompts, recipe.max_new_tokens):
        ids[index] = completion.ids
        progress.advance("item", len(ids), len(prompts))
    texts = [engine.renderer.text(ids[index]) for index in range(len(prompts))]
    with open_scorer(recipe.grader.name, job.files.get("grader"), job.time_limit) as grade:
        grades = grade(examples, texts)

    by_prompt: dict[str, list[float]] = {}
    lines = []
    for example, text, value in zip(examples, texts, grades, strict=True):
        if not 0 <= value <= 1:
            raise InputError(
                f"{job.files.get('grader')}:{recipe.grader.name}: a grader must return a number from 0 to 1, but it "
                f"gave {value} for the completion {text[:60]!r} of the example at {example.place}. Mend it."
            )
        by_prompt.setdefault(example.id, []).append(value)
        line = {"prompt": example.prompt, "answer": example.answer, "completion": text, "score": value}
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_atomically(job.folder / COMPLETIONS, "".join(lines))
    scores = Scores(
        adapter=engine.reload.adapter if engine.reload else None,
        items={key: fmean(values) for key, values in sorted(by_prompt.items())},
        truncated=fmean(completion[-1] not in engine.renderer.stop_ids for completion in ids.values()),
    )
    scores.write(job.folder / SCORES)
    progress.say(f"score {fmean(scores.items.values()):.1%} on {len(scores.items)} items")
    return Outputs([SCORES, COMPLETIONS])
