"""Refuses a task's default that would give a wrong score on its data, for preflight.py. What the user set stands."""

from tuneproof.data.rows.answers import hold_labels
from tuneproof.data.rows.cells import cell
from tuneproof.data.survey import Survey
from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.job import Stage


def require_a_grader_for_labels(plan: Plan, data: Stage, survey: Survey) -> None:
    """Refuse sets of labels under the default grader, which would take any one label of a set for right."""
    task, examples = data.label.task, [*survey.sample, *survey.golds]
    if "grader" in plan.given_keys[task] or not any(example.alternatives for example in examples):
        return
    for layout in SplitSource.of(data).layouts(decodes=False):
        cells = (cell(example.row, layout.answer or "", "") for example in survey.sample)
        if hold_labels(cells, layout.answer):
            raise InputError(
                f"tasks.{task}.grader: the lists in {layout.answer!r} of {layout.source} look like sets of labels. Set "
                '`grader = "labels"` if a reply must give them all, or `grader = "exact"` if any one is right.'
            )
