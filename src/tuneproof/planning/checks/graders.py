"""Tries a grader on the golds and on an empty answer: on a sample for planning, and on every row for `check`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from tuneproof.data.example import Example, Message
from tuneproof.data.shapes.rows.answers import references
from tuneproof.data.shapes.rows.packed import unpacked
from tuneproof.data.survey import Survey
from tuneproof.errors import InputError
from tuneproof.tasks.contract import Environment, Episode, Scorer, StepInfo
from tuneproof.tasks.graders.built_in import LABELS, LIKELIHOOD, built_in
from tuneproof.tasks.user.code import UserCode

FUNCTION_EXAMPLES, COMMAND_EXAMPLES, FORMULA_EXAMPLES = 20, 3, 300
BATCH = 64
ONE_VALUE = ("number", "math", "choice")


def try_grader(grader: str | UserCode, score: Scorer, survey: Survey) -> None:
    if isinstance(grader, UserCode):
        _try_users(grader, score, survey)
        return
    spec = built_in(grader)
    assert spec
    if spec.needs_answers:
        survey.require_answers()
    examples = survey.golds[: FORMULA_EXAMPLES if grader == "math" else None] if spec.needs_answers else []
    # Where the answer is no reply, as with a pattern, this still shows that the grader can use it.
    episodes = [Episode.replying(example, spec.gold(example) if spec.gold else "?") for example in examples]
    for example, (value, _) in zip(examples, score(episodes, StepInfo()), strict=True):
        if spec.gold and value != 1:
            raise InputError(
                f"{survey.source}, {example.place}: the {grader!r} grader cannot read the answer "
                f"{example.answer[:60]!r}. Correct the answer, or choose another `grader`, "
                "such as 'json' for tool calls."
            )
    if grader in ONE_VALUE:
        _refuse_lists(grader, score, examples, survey.source)
    if grader == LABELS and any(example.alternatives for example in (*examples, *survey.sample)):
        raise InputError(
            f"{survey.source}: each list in `answers` is read as texts of which any one is right, but the {grader!r} "
            'grader takes a set. To read it as one, set `answer = "answers"`.'
        )
    if grader == LIKELIHOOD and (several := [example for example in examples if len(example.answer) > 1]):
        raise InputError(
            f"{survey.source}, {several[0].place}: the options {several[0].answer} are all right, but the "
            f"{grader!r} grader picks one. Use `labels` or `choice`."
        )


def _refuse_lists(grader: str, score: Scorer, examples: Sequence[Example], source: str) -> None:
    """These graders would take one item of a list for the whole answer, and call the others wrong."""
    for example in examples:
        texts = references(unpacked(example.answer)) or ()
        replies = [Episode.replying(example, text) for text in texts]
        if len(replies) > 1 and any(value != 1 for value, _ in score(replies, StepInfo())):
            raise InputError(
                f"{source}, {example.place}: the answer {example.answer[:60]!r} is a list, but the {grader!r} grader "
                'takes one value. Name one item, as in `answer = "answer.0"`, or use `labels` for a set, '
                "or `exact`, which accepts any."
            )


def _try_users(code: UserCode, score: Scorer, survey: Survey) -> None:
    examples = survey.sample[: FUNCTION_EXAMPLES if code.main else COMMAND_EXAMPLES]
    gold, empty = (
        [float("nan") if value is None else value for value, _ in score(episodes, StepInfo())]
        for episodes in (list(map(Episode.gold, examples)), [Episode.replying(example, "") for example in examples])
    )
    if invalid := [value for value in gold + empty if not 0 <= value <= 1]:
        raise InputError(f"{code}: a grader must return a number from 0 to 1, but it gave {invalid[0]}. Mend it.")
    if all(value == 1 for value in empty):
        raise InputError(f"{code}: the grader gives an empty answer full marks. Make it reject one.")
    if any(example.answer for example in examples) and not any(map(float.__gt__, gold, empty)):
        raise InputError(
            f"{code}: the grader scores no gold answer above an empty one. Make it accept the golds, or if it wants "
            'them in a form of its own, give that form as `target`, such as `target = "#### {answer}"`.'
        )


class Rehearsal(NamedTuple):
    example: Example
    gold: dict[str, float | None]
    empty: dict[str, float | None]
    """These two hold each scorer's score, by its name."""
    surprise: str | None
    """What a tool really said, where the demonstration has it say something else."""


def rehearse(examples: Iterable[Example], environment: Environment, scorers: dict[str, Scorer]) -> Iterator[Rehearsal]:
    """Put each example's gold and an empty answer through the environment and the scorers, without a model."""
    remaining = iter(examples)
    while batch := list(islice(remaining, BATCH)):
        golds = [_replay(example, Episode.gold(example).turns, environment) for example in batch]
        empties = [_replay(example, [Message(role="assistant", content="")], environment) for example in batch]
        gold_scores = {name: score(golds, StepInfo()) for name, score in scorers.items()}
        empty_scores = {name: score(empties, StepInfo()) for name, score in scorers.items()}
        for index, example in enumerate(batch):
            gold = {name: scores[index].value for name, scores in gold_scores.items()}
            empty = {name: scores[index].value for name, scores in empty_scores.items()}
            yield Rehearsal(example, gold, empty, _unexpected_tool_result(golds[index]))


def _replay(example: Example, turns: Sequence[Message], environment: Environment) -> Episode:
    episode = Episode(example)
    for turn in turns:
        if turn.role == "assistant":
            episode.turns.append(turn)
            if not (answers := environment.advance([episode], StepInfo())[0]):
                break
            episode.turns += answers
    environment.finish([episode], StepInfo())
    return episode


def _unexpected_tool_result(replayed: Episode) -> str | None:
    real = [turn.content for turn in replayed.turns if turn.role == "tool"]
    shown = [turn.content for turn in Episode.gold(replayed.example).turns if turn.role == "tool"]
    return next((said for said, given in zip(real, shown, strict=False) if said.strip() != given.strip()), None)


def mean(values: Sequence[float | None]) -> float:
    return fmean([value for value in values if value is not None] or [float("nan")])
