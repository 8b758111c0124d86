"""The data stage: freezes the rows that planning chose for one split, and lists the near repeats that it found."""

import json

from tuneproof.data.example import EXAMPLES, IMAGES, read_examples
from tuneproof.stages.freezing import freeze
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import DataRecipe
from tuneproof.stages.scores import NEAR_DUPLICATES, OVERLAP
from tuneproof.storage import write_atomically
from tuneproof.workers.contract import Outputs, Reporter


def run(job: Job[DataRecipe], progress: Reporter) -> Outputs:
    assert job.outline
    held_out = {split: read_examples(folder) for split, folder in job.inputs.items()}
    repeated = {row: (split, index) for row, split, index in job.outline.repeats}
    pairs = []
    with (job.folder / EXAMPLES).open("wb", buffering=2**20) as file:
        for row, example, is_kept in freeze(job):
            if is_kept:
                file.write(example.line())
            if row in repeated:
                split, index = repeated[row]
                pairs.append(
                    {split: held_out[split][index].prompt, job.label.split: example.prompt, "place": example.place}
                )
    removed = job.recipe.overlap.removed if job.recipe.overlap else 0
    others = f"; {removed} more belong to the {' or '.join(job.inputs)} split" if removed else ""
    progress.say(f"{job.outline.size} examples{others}")
    files = [EXAMPLES, IMAGES] if job.recipe.columns.images else [EXAMPLES]
    if not job.recipe.overlap:
        return Outputs(files)
    job.recipe.overlap.write(job.folder / OVERLAP)
    report = job.folder / NEAR_DUPLICATES
    write_atomically(report, "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in pairs))
    if pairs:
        progress.say(f"{len(pairs)} rows contain or nearly repeat a held-out item: see {report}")
    return Outputs([*files, OVERLAP, NEAR_DUPLICATES])
