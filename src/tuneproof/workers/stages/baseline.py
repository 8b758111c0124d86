"""The baseline stage: scores guessing, with answers from the training split as the guesses. It needs no model."""

from collections import Counter
from statistics import fmean

from tuneproof.data.example import read_examples
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import BaselineRecipe
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.tasks.contract import Episode
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts.grading import MAX_CLASSES, by_class, by_prompt, grade


def run(job: Job[BaselineRecipe], progress: Reporter) -> Outputs:
    counts = Counter(example.answer for example in read_examples(job.inputs["answers"]))
    commonest = sorted(counts, key=lambda answer: (-counts[answer], answer))
    guesses = commonest[: 1 if job.recipe.level == "majority" else MAX_CLASSES]
    examples = list(read_examples(job.inputs["data"]))
    grades = grade(job, [[Episode.replying(example, guess) for guess in guesses] for example in examples])
    values = [fmean(score.value or 0.0 for score in group) for group in grades]
    classes = by_class(examples, values) if job.recipe.per_class else {}
    scores = Scores(items=by_prompt(examples, values), classes=classes)
    scores.write(job.folder / SCORES)
    progress.say(f"score {scores.mean:.1%} on {len(scores.items)} items")
    return Outputs([SCORES])
