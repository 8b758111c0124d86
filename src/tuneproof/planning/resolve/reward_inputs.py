"""Decides once, for task_code.py, whether a reward written for trl gets turns or text: by trying it on golds."""

import json
from contextlib import closing
from itertools import islice

from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.errors import InputError
from tuneproof.planning.resolve.own_source import package_digest
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.stage import DataStage
from tuneproof.tasks.user.child.reward_input import RewardInput
from tuneproof.tasks.user.code import UserCode
from tuneproof.tasks.user.function import TRIED_GOLDS, UserFunction


def reward_input(
    code: UserCode, recipe: CodeRecipe, data: DataStage, time_limit: float, asked: RewardInput | None
) -> RewardInput | None:
    """Return the form that was asked for, or else found. A function that is not written for trl has none.

    The finding is noted, so that a later plan of the same code and data runs none of the user's code, and agrees.
    """
    note = note_path(package_digest(), recipe.plain(), data.recipe.examples, code.is_interactive)
    if (noted := read_note(note)) is None:
        try:
            noted = _tried(code, data, time_limit)
        except InputError:  # Preflight reports it, if a stage that is still to do needs this function.
            return asked
        write_note(note, json.dumps(noted))
    return (asked or noted[0]) if noted else None


def _tried(code: UserCode, data: DataStage, time_limit: float) -> list[RewardInput]:
    """Return the one form that the trial finds, or none for a function that is not written for trl."""
    with closing(UserFunction(code, time_limit)) as function:
        if not function.is_for_trl:
            return []
        rows = set(data.outline.golds[:TRIED_GOLDS])
        examples = SplitSource.of(data).layout(decodes=False).examples(rows)
        return [function.try_on_golds(list(islice(examples, len(rows))))]
