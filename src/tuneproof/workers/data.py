"""The data stage: freezes one split of a task as JSON Lines."""

from tuneproof.recipe.freezing import freeze
from tuneproof.recipe.recipes import DataRecipe
from tuneproof.recipe.stage import Job
from tuneproof.tasks.example import EXAMPLES, read_examples, write_examples
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter


def run(job: Job[DataRecipe], progress: Reporter) -> Outputs:
    examples, removed = freeze(job, [example for folder in job.inputs.values() for example in read_examples(folder)])
    write_examples(job.folder, examples)
    others = f"; {removed} more belong to the {' or '.join(job.inputs)} split" if removed else ""
    progress.say(f"{len(examples)} examples{others}")
    return Outputs([EXAMPLES])
