"""The data stage: freezes one split of a task as JSON Lines, and reports its overlap with the held-out ones."""

import json

from tuneproof.proof.scores import NEAR_DUPLICATES, OVERLAP, Overlap
from tuneproof.recipe.data_recipe import DataRecipe
from tuneproof.recipe.freezing import freeze
from tuneproof.recipe.stage import Job
from tuneproof.storage import write_atomically
from tuneproof.tasks.example import EXAMPLES, Example, read_examples, write_examples
from tuneproof.tasks.near_duplicates import near_duplicates
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter


def run(job: Job[DataRecipe], progress: Reporter) -> Outputs:
    others = {split: read_examples(folder) for split, folder in job.inputs.items()}
    examples, removed = freeze(job, [example for split in others.values() for example in split])
    write_examples(job.folder, examples)
    taken = f"; {len(removed)} more belong to the {' or '.join(others)} split" if removed else ""
    progress.say(f"{len(examples)} examples{taken}")
    if "test" not in others:
        return Outputs([EXAMPLES])
    # Items that were held out of this very source did not leak into it.
    overlap = _report_overlap(job, examples, [] if job.recipe.shares_source else removed, others["test"])
    if overlap.near:
        progress.say(f"{overlap.near} test prompts have a near-duplicate here: see {job.folder / NEAR_DUPLICATES}")
    return Outputs([EXAMPLES, OVERLAP, NEAR_DUPLICATES])


def _report_overlap(job: Job[DataRecipe], kept: list[Example], removed: list[Example], test: list[Example]) -> Overlap:
    ids, keys = {example.id for example in test}, {example.content_key for example in test}
    exact = sum(example.id in ids for example in removed)
    prompts = list(dict.fromkeys(example.prompt for example in test))
    pairs = near_duplicates(prompts, [example.prompt for example in kept])
    lines = [
        {"test": prompts[held], job.label.split: kept[own].prompt, "place": kept[own].place}
        for held, own in pairs.items()
    ]
    write_atomically(
        job.folder / NEAR_DUPLICATES, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    )
    overlap = Overlap(exact=exact, normalised=sum(one.content_key in keys for one in removed) - exact, near=len(pairs))
    overlap.write(job.folder / OVERLAP)
    return overlap
