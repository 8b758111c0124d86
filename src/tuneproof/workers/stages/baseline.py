"""The baseline stage: scores guesses, which are answers from the training split. It needs no language model."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean

from tuneproof.data.example import Example, read_examples
from tuneproof.data.references import read_prompts
from tuneproof.errors import InputError
from tuneproof.stages.scores import COMPLETIONS, SCORES, Scores
from tuneproof.stages.stage import BaselineStage
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.built_in import pools_references
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.graders.notation import caseless, with_spaces
from tuneproof.tasks.metrics import MEAN
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.rollouts import grading
from tuneproof.workers.rollouts.classifying import classify

SIGNS = "".join(sign for sign in map(chr, range(0x2000)) if unicodedata.category(sign).startswith("M"))
WORD = rf"[\w{SIGNS}]+"
"""Python's word characters leave out the vowel signs and tone marks of scripts such as Hindi and Thai."""


def run(stage: BaselineStage, progress: Reporter) -> Outputs:
    level, training = stage.recipe.level, read_examples(stage.inputs["answers"])
    grader = stage.recipe.grader
    examples = list(read_prompts(stage.inputs["data"], pools_references(grader.name) and not grader.content))
    if level == "words":
        guesses = [[answer] for answer in word_classifier(stage, training)(examples)]
    else:
        counts = Counter(composed(example.answer) for example in training)
        commonest = sorted(counts, key=lambda answer: (-counts[answer], answer))
        guesses = [commonest[: 1 if level == "majority" else grading.MAX_CLASSES]] * len(examples)
    groups = [
        [Episode.replying(example, guess) for guess in group] for example, group in zip(examples, guesses, strict=True)
    ]
    with grading.open_grader(stage) as grade:
        grades = grade(groups)
    values, episodes = [fmean(score.value or 0.0 for score in group) for group in grades], list(chain(*groups))
    # The guesses of `chance` share their item's weight, so its metric is that of the expected counts.
    classified, given = classify(stage, episodes, list(chain(*grades)))
    if level != "chance":
        grading.write_completions(stage.folder, episodes, values, grading.read_answers(grader, episodes), given)
    classes = grading.by_class(examples, values) if stage.recipe.per_class else {}
    scores = Scores(items=grading.by_prompt(examples, values), classes=classes, classified=classified)
    scores.write(stage.folder / SCORES)
    progress.say(f"score {scores.score:.1%} on {len(scores.items)} items")
    return Outputs([SCORES, COMPLETIONS])


def word_classifier(stage: BaselineStage, training: Sequence[Example]) -> Callable[[Sequence[Example]], list[str]]:
    """Return what answers examples by a linear support vector machine, on the tf-idf of words and of pairs of words.

    In a script without spaces, each character is a word.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(lowercase=False, token_pattern=WORD, ngram_range=(1, 2), sublinear_tf=True)
    try:
        features = words.fit_transform(map(_text, training))
    except ValueError:
        raise InputError(f"tasks.{stage.label.task}.baseline: the prompts have no words. Remove 'words'.") from None
    # To be a fair rival under a metric of classes, it must give the small ones their weight too.
    classifier = LinearSVC(class_weight=None if stage.recipe.metric == MEAN else "balanced", random_state=0)
    classifier.fit(features, [composed(example.answer) for example in training])
    return lambda examples: classifier.predict(words.transform(map(_text, examples))).tolist()


def _text(example: Example) -> str:
    return with_spaces(caseless("\n".join(turn.content for turn in example.messages if turn.role != "system")))
