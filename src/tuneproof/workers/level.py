"""An eval stage without a model: what guessing scores. The guesses are answers from the training split."""

from collections import Counter
from statistics import fmean

from tuneproof.proof.scores import SCORES, Scores
from tuneproof.recipe.recipes import LevelRecipe
from tuneproof.recipe.stage import Job
from tuneproof.tasks.example import read_examples
from tuneproof.workers.grading import MAX_CLASSES, by_class, by_prompt, grade
from tuneproof.workers.outputs import Outputs
from tuneproof.workers.reporter import Reporter


def run(job: Job[LevelRecipe], progress: Reporter) -> Outputs:
    counts = Counter(example.answer for example in read_examples(job.inputs["answers"]))
    commonest = sorted(counts, key=lambda answer: (-counts[answer], answer))
    guesses = commonest[: 1 if job.recipe.level == "majority" else MAX_CLASSES]
    examples = read_examples(job.inputs["data"])
    values = list(map(fmean, grade(job, examples, [guesses] * len(examples))))
    scores = Scores(
        items=by_prompt(examples, values), classes=by_class(examples, values) if job.recipe.per_class else {}
    )
    scores.write(job.folder / SCORES)
    progress.say(f"score {scores.mean:.1%} on {len(scores.items)} items")
    return Outputs([SCORES])
