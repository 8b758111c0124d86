"""Implements `exact`, and `likelihood`, whose reply is the letter of the likeliest option."""

from tuneproof.data.example import Example
from tuneproof.tasks.graders.grader import Grader, on_text
from tuneproof.tasks.replies import written


def exact(completion: str, answer: str) -> float:
    """Score 1 if the texts are the same, apart from whitespace at their ends."""
    return float(completion.strip() == answer.strip() != "")


def _as_a_model_writes_it(example: Example) -> str:
    """Return the gold reply. A tool call's answer is bare JSON, but a model puts tags around it."""
    return written(example.supervised_turns[-1]) if example.supervised_turns[-1].tool_calls else example.answer


GRADERS = {
    "exact": Grader(score=on_text(exact), gold=_as_a_model_writes_it),
    "likelihood": Grader(score=on_text(exact), read=lambda episode: episode.final),
}
