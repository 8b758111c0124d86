"""Finds the built-in graders, by the names that a pipeline file gives them, for `open_scorer` and planning.

Their modules are loaded by name, so a grader's code counts only in the recipes that name it. See stages/code_lock.py.
"""

import pkgutil
from importlib import import_module

from tuneproof.tasks import graders
from tuneproof.tasks.graders.grader import Grader
from tuneproof.tasks.judge import JUDGE

ENVIRONMENT = "environment"
LABELS = "labels"
OUT_OF_RANGE = "For OpenEnv or verifiers, give the lowest and the highest reward as `reward_range = [LOW, HIGH]`."
LIKELIHOOD = "likelihood"
"""An evaluation with this grader samples nothing: the reply is the letter of the likeliest option."""
SUCCESS, BEST_SCORE, NATURALNESS = OF_A_TARGET = ("success", "best_score", "naturalness")
"""Graders of a frozen target's probes, which need a task with `under_test`."""


_modules = [f"{graders.__name__}.{module.name}" for module in pkgutil.iter_modules(graders.__path__)]
MODULES = {name: module for module in _modules for name in getattr(import_module(module), "GRADERS", {})}
"""The module that defines each grader."""
GRADERS: dict[str, Grader] = {name: import_module(module).GRADERS[name] for name, module in MODULES.items()}


def is_partial(name: str) -> bool:
    """Tell whether this names a built-in grader that gives partial credit on free text."""
    return name in GRADERS and GRADERS[name].is_partial


def pools_references(name: str) -> bool:
    """Tell whether, for the grader of this name, the rows that repeat a prompt are one item with several references."""
    return is_partial(name) or name == JUDGE


def built_in(name: str) -> Grader | None:
    """Return the grader of that name in GRADERS, or make one such as "regex:PATTERN". Any other name gives None."""
    key, colon, argument = name.partition(":")
    grader = GRADERS.get(key)
    if grader and colon:
        return grader.with_argument(argument) if grader.with_argument else None
    return grader


def module_of(name: str) -> str:
    return MODULES[name.partition(":")[0]]
