"""Refuses a budget that is plainly too small, for workflow/rounds.py. A race checks again once it has been timed."""

from tuneproof.durations import budget_text, time_text
from tuneproof.errors import InputError
from tuneproof.planning.plan import Plan

FASTEST = 2
"""A machine may be this many times as fast as planning estimates."""


def require_a_fair_budget(plan: Plan) -> None:
    least = max((planned.least_budget or 0 for planned in plan.races), default=0)
    if plan.budget and plan.budget * FASTEST < least:
        raise InputError(
            f"{plan.file.name}: budget: {time_text(plan.budget)} cannot give each run a fair try, which by an estimate "
            f'takes {budget_text(least)} here. Set `budget = "{budget_text(least)}"` or more, or remove a run.'
        )
