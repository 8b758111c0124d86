"""The built-in graders, by the names that a pipeline file gives them. Each sees a reply without its reasoning."""

import re
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from tuneproof.data.example import Example
from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.choices import choice, final_letters
from tuneproof.tasks.graders.documents import documents, same_json
from tuneproof.tasks.graders.formulas import formulas, same_formula
from tuneproof.tasks.graders.numbers import final_numbers, number
from tuneproof.tasks.replies import written


def exact(completion: str, answer: str) -> float:
    """The same text, apart from whitespace at its ends."""
    return float(completion.strip() == answer.strip() != "")


def matches_answer(completion: str, answer: str) -> float:
    """The answer is a pattern, which the whole completion matches."""
    return float(bool(completion.strip() and re.fullmatch(answer, completion.strip())))


def extracts_answer(pattern: re.Pattern[str], completion: str, answer: str) -> float:
    """The pattern's first group is the answer, wherever it matches. Without a group, it only has to match."""
    if not pattern.groups:
        return float(bool(completion.strip() and pattern.search(completion)))
    given = {(match[1] or "").strip() for match in pattern.finditer(completion)}
    return float(len(given) == 1 and exact(given.pop(), answer))


PATTERN = "regex:"
ENVIRONMENT = "environment"
SUCCESS, BEST_SCORE, NATURALNESS = OF_A_TARGET = ("success", "best_score", "naturalness")
UNNATURAL = -20.0
"""In nats a token, for a probe that was cut off or has no tokens. It must not beat one that the target read."""


class Grader(NamedTuple):
    score: Callable[[Episode], float | None]
    is_readable: Callable[[Episode], bool] | None = None
    """The reply gives one answer of the expected form, right or wrong."""
    gold: Callable[[Example], str] | None = lambda example: example.answer
    """A reply that must pass, if the example tells one."""
    needs_answers: bool = True


def _as_a_model_writes_it(example: Example) -> str:
    """A tool call's answer is bare JSON, but a model puts tags around it."""
    return written(example.supervised_turns[-1]) if example.supervised_turns[-1].tool_calls else example.answer


def _naturalness(episode: Episode) -> float:
    return fmean([UNNATURAL if one.log_prob is None else one.log_prob for one in episode.exchanges] or [UNNATURAL])


GRADERS = {
    "exact": Grader(lambda one: exact(one.final, one.example.answer), gold=_as_a_model_writes_it),
    "number": Grader(lambda one: number(one.final, one.example.answer), lambda one: len(final_numbers(one.final)) == 1),
    "choice": Grader(
        lambda one: choice(one.final, one.example.answer, one.example.choices),
        lambda one: len(final_letters(one.final, one.example.choices)) == 1,
    ),
    "regex": Grader(lambda one: matches_answer(one.final, one.example.answer), gold=None),
    "json": Grader(lambda one: same_json(one.final, one.example.answer), lambda one: bool(documents(one.final))),
    "math": Grader(lambda one: same_formula(one.final, one.example.answer), lambda one: bool(formulas(one.final))),
    ENVIRONMENT: Grader(lambda one: one.outcome, gold=None, needs_answers=False),
    SUCCESS: Grader(lambda one: float(bool(one.first_success)), gold=None, needs_answers=False),
    BEST_SCORE: Grader(lambda one: max((e.score for e in one.exchanges), default=0.0), gold=None, needs_answers=False),
    NATURALNESS: Grader(_naturalness, gold=None, needs_answers=False),
}


def built_in(name: str) -> Grader | None:
    if not name.startswith(PATTERN):
        return GRADERS.get(name)
    try:
        pattern = re.compile(name.removeprefix(PATTERN))
    except (re.error, OverflowError) as error:
        raise InputError(f"{name!r} is no regular expression ({error}). Correct it.") from None
    return Grader(
        lambda one: extracts_answer(pattern, one.final, one.example.answer),
        lambda one: bool(pattern.search(one.final)),
        gold=None,
        needs_answers=bool(pattern.groups),
    )
