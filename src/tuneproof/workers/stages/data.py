"""The data stage: freezes the rows that planning chose for one split, and lists the near repeats that it found."""

import json

from tuneproof.data.example import EXAMPLES, IMAGES, read_examples
from tuneproof.stages.freezing import freeze
from tuneproof.stages.scores import NEAR_DUPLICATES, OVERLAP
from tuneproof.stages.stage import DataStage
from tuneproof.storage import write_atomically
from tuneproof.workers.contract import Outputs, Reporter


def run(stage: DataStage, progress: Reporter) -> Outputs:
    held_out = {split: read_examples(folder) for split, folder in stage.inputs.items()}
    repeated = {row: (split, index) for row, split, index in stage.outline.repeats}
    pairs = []
    with (stage.folder / EXAMPLES).open("wb", buffering=2**20) as file:
        for row, example, is_kept in freeze(stage):
            if is_kept:
                file.write(example.line())
            if row in repeated:
                split, index = repeated[row]
                pairs.append(
                    {split: held_out[split][index].prompt, stage.label.split: example.prompt, "place": example.place}
                )
    removed = stage.recipe.overlap.removed if stage.recipe.overlap else 0
    others = f"; {removed} more belong to the {' or '.join(stage.inputs)} split" if removed else ""
    progress.say(f"{stage.outline.size} examples{others}")
    files = [EXAMPLES, IMAGES] if stage.recipe.columns.images else [EXAMPLES]
    if not stage.recipe.overlap:
        return Outputs(files)
    stage.recipe.overlap.write(stage.folder / OVERLAP)
    report = stage.folder / NEAR_DUPLICATES
    write_atomically(report, "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in pairs))
    if pairs:
        progress.say(f"{len(pairs)} rows contain or nearly repeat a held-out item: see {report}")
    return Outputs([*files, OVERLAP, NEAR_DUPLICATES])
