"""Refuses a task's default that would give a wrong score on its data, for preflight.py. What the user set stands."""

import sys
from collections.abc import Callable

from tuneproof.config.pipeline import Task
from tuneproof.data.cells import cell
from tuneproof.data.example import Example
from tuneproof.data.shapes.rows.answers import hold_labels
from tuneproof.data.survey import Survey
from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.stage import DataStage, EvalStage
from tuneproof.streams import harmless
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.grader_suggestion import PROMPTS_PER_CLASS
from tuneproof.tasks.graders.built_in import LIKELIHOOD, built_in

MOST_CUT_OFF = 0.01
"""This share of the golds may be too long for a reply, unless they are classes."""


def require_a_grader_for_labels(plan: Plan, data: DataStage, survey: Survey) -> None:
    """Refuse sets of labels under the default grader, which would take any one label of a set for right."""
    task, examples = str(data.label.task), [*survey.sample, *survey.golds]
    if "grader" in plan.given_keys[task] or not any(example.alternatives for example in examples):
        return
    for layout in SplitSource.of(data).layouts(decodes=False):
        cells = (cell(example.row, layout.answer or "", "") for example in survey.sample)
        if hold_labels(cells, layout.answer):
            raise InputError(
                f"tasks.{task}.grader: the lists in {layout.answer!r} of {layout.source} look like sets of labels. Set "
                '`grader = "labels"` if a reply must give them all, or `grader = "exact"` if any one is right.'
            )


def check_reply_lengths(plan: Plan, stage: EvalStage, survey: Survey, count: Callable[[list[str]], list[int]]) -> None:
    """Refuse the default `max_new_tokens` if right replies would be cut off, and warn of such a limit that was set."""
    recipe, task = stage.recipe, str(plan.data[stage.inputs["data"]].label.task)
    grader = None if recipe.grader.content else built_in(recipe.grader.name)
    is_taught = any(run.method == "sft" and run.label.task == task for run in plan.runs)
    is_taught = is_taught or bool(recipe.prompt and recipe.prompt.shots)
    if recipe.grader.name == LIKELIHOOD or not (is_taught or recipe.grader.judge or (grader and grader.gold)):
        return

    def reply(example: Example) -> str:
        """Return the reply that the model is taught, with any working, or else the shortest that is right."""
        has_its_own = is_taught and (example.target != example.answer or example.demonstration)
        return Episode.gold(example).reply if has_its_own else min(example.references, key=len)

    are_classes, limit = len(survey.golds) <= survey.size / PROMPTS_PER_CLASS, recipe.max_new_tokens
    examples = [*survey.sample, *(survey.golds if are_classes else ())]
    long = [example for example in examples if len(reply(example).encode()) >= limit]  # A token is at least a byte.
    lengths = count(list(map(reply, long))) if long else []
    if sum(length > limit for length in lengths) <= (0 if are_classes else MOST_CUT_OFF * len(examples)):
        return
    message = (
        f"tasks.{task}.max_new_tokens: replies are cut off at {limit} tokens, but a right one for {survey.source}, "
        f"{long[lengths.index(max(lengths))].place} takes {max(lengths)}. Set it to at least that."
    )
    if "max_new_tokens" not in plan.given_keys[task] and limit == Task.model_fields["max_new_tokens"].default:
        raise InputError(message)
    print(harmless(f"warning: {message}"), file=sys.stderr)
