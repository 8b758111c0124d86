"""Tells whether a task's grader or reward can score its `unlabelled` prompts. In doubt, it cannot.

training_stages.py asks, to choose the prompts of each run.
"""

import json
from collections.abc import Sequence
from functools import cached_property

from tuneproof.data.example import Example
from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.errors import InputError
from tuneproof.planning.resolve.own_source import package_digest
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime.software import trainers_are_installed
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.stage import DataStage
from tuneproof.tasks.contract import Episode, Scorer, StepInfo
from tuneproof.tasks.graders.built_in import built_in
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.code import NotInstalled
from tuneproof.tasks.user.function import TRIED_GOLDS, WRONG_REPLY, UserFunction, with_ids


class GoldCheck:
    def __init__(self, code: TaskCode, labelled: DataStage, unlabelled: DataStage) -> None:
        self._code, self._labelled, self._unlabelled = code, labelled, unlabelled

    @property
    def has_golds(self) -> bool:
        return bool(self._golds)

    def needs_gold(self, scorer: CodeRecipe) -> bool:
        """What is found of the user's code is noted, so that a later plan runs none of it, and agrees."""
        if scorer.judge:
            return scorer.judge.references
        if not scorer.content:
            grader = built_in(scorer.name)
            return not grader or grader.needs_answers
        if not self.has_golds:
            return False
        data = [stage.recipe.examples for stage in (self._labelled, self._unlabelled)]
        note = note_path(package_digest(), scorer.plain(), data)
        if (noted := read_note(note)) is None:
            try:
                with open_scorer(self._code.located(scorer)[scorer.key], self._code.task.time_limit) as score:
                    noted = [self._reads_gold(score)]
            except NotInstalled:
                if trainers_are_installed():
                    raise
                return True  # Only the workers' environment can run it.
            write_note(note, json.dumps(noted))
        return bool(noted[0])

    def _reads_gold(self, score: Scorer) -> bool:
        """Go by a function's parameters. Code that gets the whole row must score as well without the gold's columns."""
        if isinstance(score, UserFunction) and score.takes_gold is not None:
            return score.takes_gold
        replies = [*(Episode.gold(example).reply for example in self._golds), *[WRONG_REPLY] * len(self._golds)]

        def scores(examples: Sequence[Example]) -> list[float | None]:
            episodes = map(Episode.replying, [*examples, *examples], replies)
            return [value for value, _ in score(list(map(with_ids, episodes)), StepInfo())]

        try:
            with_golds, without = scores(self._golds), scores(list(map(self._as_unlabelled, self._golds)))
        except InputError:
            return True
        return with_golds != without or len(set(with_golds)) == 1  # Scores that are all equal show nothing.

    def _as_unlabelled(self, example: Example) -> Example:
        row = {column: value for column, value in example.row.items() if column in self._unlabelled_columns}
        return example.without_gold().replace(row=row)

    @cached_property
    def _unlabelled_columns(self) -> set[str]:
        """The columns that are filled in some unlabelled rows, but for that of the answer."""
        rows = [example.row for example in _examples(self._unlabelled, self._unlabelled.outline.sample)]
        filled = {column for row in rows for column, value in row.items() if value not in (None, "")}
        return filled - {(self._unlabelled.recipe.columns.answer or "").partition(".")[0]}

    @cached_property
    def _golds(self) -> list[Example]:
        examples = _examples(self._labelled, self._labelled.outline.golds[: TRIED_GOLDS + 1])
        return [example for example in examples if example.answer][:TRIED_GOLDS]


def _examples(data: DataStage, rows: Sequence[int]) -> list[Example]:
    return list(SplitSource.of(data).layout(decodes=False).examples(set(rows)))
