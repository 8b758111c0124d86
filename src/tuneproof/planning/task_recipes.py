"""The parts of a recipe that come from the task, for building.py: how it is prompted, decoded and graded."""

from collections.abc import Sequence
from pathlib import Path

from tuneproof.config.competitors import PromptRun
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime.models import PROCESSOR_FILES, folder_digest
from tuneproof.stages.recipes import CodeRecipe, Decoding, Prompting
from tuneproof.tasks.graders.built_in import GRADERS, pools_references


def prompting_of(
    code: TaskCode, model_folder: Path | None, scorers: Sequence[CodeRecipe] = (), samples: bool = True
) -> Prompting:
    task = code.task
    return Prompting(
        thinking=task.thinking,
        world=code.environment,
        target=code.target.recipe if code.target and samples else None,
        image_options=task.image_options,
        processor=folder_digest(model_folder, PROCESSOR_FILES) if model_folder and task.images else None,
        pools_references=samples and any_pools_references([code.grader, *scorers]),
    )


def decoding_of(code: TaskCode) -> Decoding:
    return Decoding(max_turns=code.task.turns, stop=tuple(sorted(code.task.stop or ())), constraint=code.constraint)


def as_prompted(code: TaskCode, key: str, run: PromptRun, prompting: Prompting) -> tuple[Prompting, Decoding]:
    """Return the task's rules, with those that a prompted run sets in their place. `key` names the run."""
    decoding = decoding_of(code)
    if run.thinking is not None:
        prompting = prompting.replace(thinking=run.thinking)
    if run.stop:
        decoding = decoding.replace(stop=tuple(sorted(run.stop)))
    if run.constraint:
        decoding = decoding.replace(constraint=code.checked_constraint(f"{key}.constraint", run.constraint))
    return prompting, decoding


def any_pools_references(scorers: Sequence[CodeRecipe]) -> bool:
    return any(pools_references(scorer.name) and not scorer.content for scorer in scorers)


def libraries(scorers: Sequence[CodeRecipe], is_constrained: bool = False) -> list[str]:
    """Return the packages that only some tasks use, and that can change their results."""
    packages = [
        package for name, grader in GRADERS.items() if CodeRecipe(name=name) in scorers for package in grader.packages
    ]
    return [*packages, "llguidance"] if is_constrained else packages
