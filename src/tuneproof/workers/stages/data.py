"""The data stage: freezes one split of a task as JSON Lines, and reports its overlap with the held-out ones."""

import json
from collections import Counter
from collections.abc import Iterator

from tuneproof.data.example import EXAMPLES, IMAGES, Example, read_examples
from tuneproof.data.near_duplicates import Prompt, near_duplicates
from tuneproof.stages.freezing import freeze
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import DataRecipe
from tuneproof.stages.scores import NEAR_DUPLICATES, OVERLAP, Overlap
from tuneproof.storage import write_atomically
from tuneproof.workers.contract import Outputs, Reporter


def run(job: Job[DataRecipe], progress: Reporter) -> Outputs:
    taken = {
        example.content_key: split for split in reversed(job.inputs) for example in read_examples(job.inputs[split])
    }
    test = read_examples(job.inputs["test"]) if "test" in job.inputs else []
    ids, prompts = {example.id for example in test}, list(dict.fromkeys(map(_prompt, test)))
    counts: Counter[str] = Counter()

    def write() -> Iterator[Prompt]:
        """The search for near-duplicates draws on this, so the source is not read again for it."""
        with (job.folder / EXAMPLES).open("wb", buffering=2**20) as file:
            for example, is_kept in freeze(job, taken):
                counts["kept" if is_kept else "removed"] += 1
                if is_kept:
                    file.write(example.line())
                    yield _prompt(example)
                # Items that were held out of this very source did not leak into it.
                elif taken[example.content_key] == "test" and not job.recipe.shares_source:
                    counts["exact" if example.id in ids else "normalised"] += 1

    written = write()
    pairs = near_duplicates(prompts, written, job.folder) if prompts else {}
    for _ in written:
        pass
    others = f"; {counts['removed']} more belong to the {' or '.join(job.inputs)} split" if counts["removed"] else ""
    progress.say(f"{counts['kept']} examples{others}")
    files = [EXAMPLES, IMAGES] if job.recipe.columns.images else [EXAMPLES]
    if not prompts:
        return Outputs(files)
    _report_near_duplicates(job, prompts, pairs)
    Overlap(exact=counts["exact"], normalised=counts["normalised"], near=len(pairs)).write(job.folder / OVERLAP)
    if pairs:
        progress.say(f"{len(pairs)} test prompts have a near-duplicate here: see {job.folder / NEAR_DUPLICATES}")
    return Outputs([*files, OVERLAP, NEAR_DUPLICATES])


def _prompt(example: Example) -> Prompt:
    return Prompt(example.prompt, tuple([image for message in example.messages for image in message.images]))


def _report_near_duplicates(job: Job[DataRecipe], prompts: list[Prompt], pairs: dict[int, int]) -> None:
    kept = read_examples(job.folder)
    lines = [
        {"test": prompts[held].text, job.label.split: kept[own].prompt, "place": kept[own].place}
        for held, own in pairs.items()
    ]
    write_atomically(
        job.folder / NEAR_DUPLICATES, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    )
