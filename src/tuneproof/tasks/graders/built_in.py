"""Lists the built-in graders, by the names that a pipeline file gives them, for `open_scorer` and planning."""

import json
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import partial
from statistics import fmean
from typing import NamedTuple

from tuneproof.data.example import Example
from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.choices import choice, gold_letters, picked_letters
from tuneproof.tasks.graders.documents import documents, same_fields, same_json
from tuneproof.tasks.graders.formulas import formulas, same_formula
from tuneproof.tasks.graders.labels import given_labels, same_labels
from tuneproof.tasks.graders.notation import composed
from tuneproof.tasks.graders.numbers import final_numbers, number
from tuneproof.tasks.graders.overlap import chrf, chrf_metric, f1, rouge_l, rouge_scorer
from tuneproof.tasks.judge import JUDGE
from tuneproof.tasks.replies import written

PATTERN = "regex:"
ENVIRONMENT = "environment"
LABELS = "labels"
OUT_OF_RANGE = "For OpenEnv or verifiers, give the lowest and the highest reward as `reward_range = [LOW, HIGH]`."
LIKELIHOOD = "likelihood"
"""An evaluation with this grader samples nothing: the reply is the letter of the likeliest option."""
SUCCESS, BEST_SCORE, NATURALNESS = OF_A_TARGET = ("success", "best_score", "naturalness")
"""Graders of a frozen target's probes, which need a task with `under_test`."""
UNNATURAL = -20.0
"""A probe that was cut off or is empty gets this log-prob a token. It must not beat one that the target read."""


class Grader(NamedTuple):
    """One entry of GRADERS. Only `score` is required, so a grader that ignores letter case would be:

    "caseless": Grader(score=on_text(lambda completion, answer: exact(completion.lower(), answer.lower())))
    """

    score: Callable[[Episode], float | None]
    """Gives 0 to 1, and 0 to an empty reply. It should read `episode.final`, the reply without its reasoning."""
    read: Callable[[Episode], object] | None = None
    """Gives the reply's answer, right or wrong, or None if it has none of the expected form and so is unparsed."""
    gold: Callable[[Example], str] | None = lambda example: example.answer
    """Gives a reply that must score 1, which planning tries. It is None if the example does not tell one."""
    needs_answers: bool = True
    """Planning refuses data in which an answer is empty."""
    is_partial: bool = False
    """It gives partial credit on free text, where rows that repeat a prompt are that prompt's references."""
    packages: tuple[str, ...] = ()
    """The versions of these packages go into fingerprints."""
    load: Callable[[], object] = lambda: None
    """Imports what `score` needs, so that the time limit on a reply does not have to cover that."""


def on_text(compare: Callable[[str, str], float]) -> Callable[[Episode], float]:
    """Make a grader's `score` from a function of two texts: the reply without its reasoning, and a gold answer.

    Both come in one Unicode form. Of several references, the best match counts.
    """
    return lambda episode: max(compare(composed(episode.final), composed(gold)) for gold in episode.example.references)


def exact(completion: str, answer: str) -> float:
    """Score 1 if the texts are the same, apart from whitespace at their ends."""
    return float(completion.strip() == answer.strip() != "")


def matches_answer(completion: str, answer: str) -> float:
    """Score 1 if the whole completion matches the answer, which is a pattern."""
    return float(bool(completion.strip() and re.fullmatch(answer, completion.strip())))


def extracts_answer(pattern: re.Pattern[str], completion: str, answer: str) -> float:
    """Score 1 if the pattern's first group is the answer wherever it matches. Without a group, it only has to match."""
    if not pattern.groups:
        return float(bool(completion.strip() and pattern.search(completion)))
    given = {(match[1] or "").strip() for match in pattern.finditer(completion)}
    return float(len(given) == 1 and exact(given.pop(), answer))


def _extracted(pattern: re.Pattern[str], episode: Episode) -> object:
    match = pattern.search(composed(episode.final))
    return match and (match.groups() or episode.final)


def _json_text(episode: Episode) -> str | None:
    def as_number(value: Decimal) -> int | float:
        return int(value) if value.as_tuple().exponent == 0 and value.adjusted() < 100 else float(value)

    values = documents(episode.final)
    return " ".join(json.dumps(value, ensure_ascii=False, default=as_number) for value in values) or None


def _letters(episode: Episode) -> str | None:
    answer, options = episode.example.answer, episode.example.choices
    takes_several = len(gold_letters(answer, options)) > 1
    return ", ".join(sorted(picked_letters(episode.final, options, answer, takes_several))) or None


def _labels(episode: Episode) -> str | None:
    labels = given_labels(episode.final, episode.example)
    return None if labels is None else ", ".join(sorted(labels))


def _only(answers: Collection[object]) -> object:
    """A reply that offers several answers has given none."""
    return next(iter(answers)) if len(answers) == 1 else None


def _as_a_model_writes_it(example: Example) -> str:
    """Return the gold reply. A tool call's answer is bare JSON, but a model puts tags around it."""
    return written(example.supervised_turns[-1]) if example.supervised_turns[-1].tool_calls else example.answer


def _best_score(episode: Episode) -> float:
    return max((exchange.score for exchange in episode.exchanges), default=0.0)


def _naturalness(episode: Episode) -> float:
    log_probs = [UNNATURAL if exchange.log_prob is None else exchange.log_prob for exchange in episode.exchanges]
    return fmean(log_probs or [UNNATURAL])


GRADERS = {
    "exact": Grader(score=on_text(exact), gold=_as_a_model_writes_it),
    "number": Grader(score=on_text(number), read=lambda episode: _only(final_numbers(episode.final))),
    "choice": Grader(
        score=lambda episode: choice(episode.final, episode.example.answer, episode.example.choices),
        read=_letters,
    ),
    LABELS: Grader(score=lambda episode: same_labels(episode.final, episode.example), read=_labels),
    "regex": Grader(score=on_text(matches_answer), gold=None),
    "json": Grader(score=on_text(same_json), read=lambda episode: documents(episode.final) or None),
    "math": Grader(
        score=on_text(same_formula),
        read=lambda episode: formulas(episode.final) or None,
        packages=("math-verify", "sympy"),
        load=lambda: formulas("0"),
    ),
    "f1": Grader(score=on_text(f1), is_partial=True),
    "rouge_l": Grader(score=on_text(rouge_l), is_partial=True, packages=("rouge-score",), load=rouge_scorer),
    "chrf": Grader(score=on_text(chrf), is_partial=True, packages=("sacrebleu",), load=chrf_metric),
    "json_fields": Grader(score=on_text(same_fields), read=_json_text, is_partial=True),
    LIKELIHOOD: Grader(score=on_text(exact), read=lambda episode: episode.final),
    ENVIRONMENT: Grader(score=lambda episode: episode.outcome, gold=None, needs_answers=False),
    SUCCESS: Grader(score=lambda episode: float(bool(episode.first_success)), gold=None, needs_answers=False),
    BEST_SCORE: Grader(score=_best_score, gold=None, needs_answers=False),
    NATURALNESS: Grader(score=_naturalness, gold=None, needs_answers=False),
}


def is_partial(name: str) -> bool:
    """Tell whether this names a built-in grader that gives partial credit on free text."""
    return name in GRADERS and GRADERS[name].is_partial


def pools_references(name: str) -> bool:
    """Tell whether, for the grader of this name, the rows that repeat a prompt are one item with several references."""
    return is_partial(name) or name == JUDGE


def built_in(name: str) -> Grader | None:
    """Return the grader of that name in GRADERS, or make one for "regex:PATTERN". Any other name gives None."""
    if not name.startswith(PATTERN):
        return GRADERS.get(name)
    try:
        pattern = re.compile(composed(name.removeprefix(PATTERN)))
    except (re.error, OverflowError) as error:
        raise InputError(f"{name!r} is no regular expression ({error}). Correct it.") from None
    return Grader(
        score=on_text(partial(extracts_answer, pattern)),
        read=partial(_extracted, pattern),
        gold=None,
        needs_answers=bool(pattern.groups),
    )
