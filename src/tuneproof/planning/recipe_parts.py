"""Makes the parts of recipes for building.py, from a task's code and a run's table. A `key` names the run in errors."""

import math
from collections.abc import Sequence
from pathlib import Path

from tuneproof.config.competitors import PromptRun
from tuneproof.errors import InputError
from tuneproof.methods.registry import METHODS
from tuneproof.methods.spec import Run, TrainingSettings
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.models import PROCESSOR_FILES, folder_digest
from tuneproof.settings import MOST_STEPS
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.recipes import CodeRecipe, Decoding, EvalRecipe, Lora, Prompting, Runtime, Validation
from tuneproof.stages.stage import SNAPSHOT_SCORER, DataStage, Stage, TrainStage
from tuneproof.tasks.graders.built_in import GRADERS, pools_references

DEFAULT_LORA_RANK = 16
USUAL_VALIDATIONS = 5
"""With `keep = "best"` and no `evaluate_every`, a run is scored this many times."""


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
    """Return the task's rules, with those that a prompted run sets in their place."""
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
    used = {scorer.name for scorer in scorers if not scorer.content}
    packages = [package for name, grader in GRADERS.items() if name in used for package in grader.packages]
    return [*packages, "llguidance"] if is_constrained else packages


def settings_of(
    run: Run, key: str, data: Sequence[DataStage], pools_references: bool, resolver: Resolver
) -> TrainingSettings:
    """Return the run's settings with `epochs` as steps, so that a recipe is the same whichever was written."""
    kind = METHODS[run.method].settings
    settings = kind(**run.model_dump(include=set(kind.model_fields)))
    if run.epochs:
        size = sum(each.outline.items(pools_references) if run.samples else each.outline.replies for each in data)
        steps = max(1, math.ceil(round(run.epochs * size / run.batch_size, 6)))
        if steps > MOST_STEPS:
            why = f"it makes {steps:,} steps, and the limit is {MOST_STEPS:,}. Lower it, or set `limit`."
            raise resolver.error(f"{key}.epochs", why)
        settings = settings.replace(steps=steps)
    if problem := settings.schedule_problem():
        raise InputError(f"{resolver.file}: {key}.{problem}")
    return settings


def validation_of(
    run: Run, steps: int, code: TaskCode, model: LocatedModel, data: DataStage, runtime: Runtime
) -> Validation:
    # verl's vLLM is in servers that end with the training.
    has_vllm = "vllm" in runtime.software and not BACKENDS[run.backend].runs_on_ray
    runtime = runtime.replace(sampler="vllm" if has_vllm else "transformers")
    evaluation = EvalRecipe(
        code=code_identity(SNAPSHOT_SCORER),
        model=model.model,
        train=None,
        data=data.recipe.examples,
        grader=code.grader,
        max_new_tokens=code.task.max_new_tokens,
        prompting=prompting_of(code, model.folder),
        decoding=decoding_of(code),
        metric=code.task.metric,
        per_class=False,
        pass_at=None,
        runtime=runtime,
    )
    every = run.evaluate_every or math.ceil(steps / USUAL_VALIDATIONS)
    return Validation(every=every, keep=run.keep, evaluation=evaluation)


def lora_of(run: Run, key: str, parent: Stage | None, resolver: Resolver) -> Lora:
    modules = tuple(sorted(run.lora_modules)) if run.lora_modules else None
    if not isinstance(parent, TrainStage):
        rank = run.lora_rank or DEFAULT_LORA_RANK
        return Lora(rank=rank, alpha=run.lora_alpha or 2.0 * rank, modules=modules)
    asked = {"rank": run.lora_rank, "alpha": run.lora_alpha, "modules": modules}
    for name, inherited in parent.recipe.lora:
        if asked[name] not in (None, inherited):
            message = f"a run goes on with its parent's adapter. Set this key in runs.{run.start_from} instead."
            raise resolver.error(f"{key}.lora_{name}", message)
    return parent.recipe.lora
