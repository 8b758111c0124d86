"""Tries a grader on the golds and on an empty answer, before anything depends on it."""

from tuneproof.errors import InputError
from tuneproof.recipe.survey import Survey
from tuneproof.tasks.contract import Episode, Moment, Scorer
from tuneproof.tasks.graders.built_in import built_in
from tuneproof.tasks.user.code import UserCode

USER_TRIALS, COMMAND_TRIALS, FORMULA_TRIALS = 20, 3, 300


def try_grader(grader: str | UserCode, score: Scorer, survey: Survey) -> None:
    if isinstance(grader, UserCode):
        _try_users(grader, score, survey)
        return
    known = built_in(grader)
    assert known
    if known.needs_answers:
        require_answers(survey)
    examples = survey.golds[: FORMULA_TRIALS if grader == "math" else None] if known.needs_answers else []
    # Where the answer is no reply, as with a pattern, this still shows that the grader can use it.
    episodes = [Episode.replying(example, known.gold(example) if known.gold else "?") for example in examples]
    for example, (value, _) in zip(examples, score(episodes, Moment()), strict=True):
        if known.gold and value != 1:
            raise InputError(
                f"{survey.source}, {example.place}: the {grader!r} grader cannot read the answer "
                f"{example.answer[:60]!r}. Correct the answer, or choose another `grader`, "
                "such as 'json' for tool calls."
            )


def require_answers(survey: Survey, for_teaching: bool = False) -> None:
    blank = [one for one in survey.golds if not (one.answer or (for_teaching and (one.target or one.demonstration)))]
    if len(blank) == len(survey.golds):
        columns = list(survey.golds[0].row)
        raise InputError(f"{survey.source}: no answers found among {columns}. Name their column with `answer`.")
    if blank:
        raise InputError(f"{survey.source}, {blank[0].place}: the answer is empty. Fill it in or remove the row.")


def _try_users(code: UserCode, score: Scorer, survey: Survey) -> None:
    examples = survey.sample[: USER_TRIALS if code.main else COMMAND_TRIALS]
    gold, empty = (
        [float("nan") if value is None else value for value, _ in score(episodes, Moment())]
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
