"""Says what a record's score measures, for the leaderboard and the model card."""

import re

from tuneproof.records.files import Record
from tuneproof.tasks.metrics import BALANCED_ACCURACY, MACRO_F1

OF_METRICS = {MACRO_F1: "macro-F1", BALANCED_ACCURACY: "balanced accuracy"}
OF_GRADERS = {
    **dict.fromkeys(("exact", "number", "math", "choice", "likelihood", "json", "regex"), "accuracy"),
    "f1": "token F1",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "labels": "label F1",
    "json_fields": "field F1",
    "environment": "environment's score",
    "success": "success rate",
    "best_score": "best probe's score",
    "judge": "judge's score",
}


def measure_of(record: Record) -> str:
    """Name what a scored record's score measures, in words that can head a column."""
    assert record.scores
    if classified := record.scores.classified:
        of_one = "F1 of one class" if classified.label is None else f"F1 of {classified.label!r}"
        return OF_METRICS.get(classified.metric, of_one)
    grader = record.recipes["eval"]["grader"]
    name, _, pattern = str(grader["name"]).partition(":")
    if grader["content"]:
        return "command's score" if name == "command" else f"mean of {name}()"
    if pattern and not re.compile(pattern).groups:  # No answer is compared, so nothing is right or wrong.
        return "match rate"
    return OF_GRADERS.get(name, name)
