"""Where a stage that loads a model runs: its device, its environment or image, and the software that is there."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tuneproof.recipe import backends, environment
from tuneproof.recipe.containers import Containers
from tuneproof.recipe.pipeline import AnyRun, Pipeline, Task
from tuneproof.recipe.recipes import Backend, CodeRecipe, Runtime
from tuneproof.recipe.resolver import Resolver
from tuneproof.tasks.user.code import UserCode


class Place(NamedTuple):
    runtime: Runtime
    job: dict[str, Any]
    """The fields of its job that say where it runs."""


def libraries(scorers: Sequence[CodeRecipe], is_constrained: bool = False) -> tuple[str, ...]:
    """The packages that only some tasks use, and that can change their results."""
    return ("math-verify", "sympy") * (CodeRecipe(name="math") in scorers) + ("llguidance",) * is_constrained


class Placer:
    def __init__(self, pipeline: Pipeline, resolver: Resolver) -> None:
        device, precision = environment.choose_device(pipeline.device, pipeline.precision)
        self._pipeline, self._resolver, self._containers = pipeline, resolver, Containers(pipeline, resolver, device)
        self._usual = Runtime(
            device=device,
            precision=precision,
            gpus=int(device == "cuda"),
            fast_path=pipeline.fast_path,
            sampler=pipeline.sampler,
            software={},
        )
        if why := backends.sampler_refusal(pipeline, self._usual):
            raise resolver.error("sampler", why)

    def inference(self, task: Task, code: Iterable[UserCode], extras: tuple[str, ...]) -> Place:
        lock, sampling = backends.evaluation_environment(self._pipeline.sampler)
        return self._place(task, "trl", (lock, (*environment.EVALUATION_PACKAGES, *sampling, *extras)), code)

    def training(self, name: str, run: AnyRun, task: Task, code: Iterable[UserCode], extras: tuple[str, ...]) -> Place:
        for key, why in backends.refusals(self._pipeline, run, task, self._usual):
            raise self._resolver.error(f"runs.{name}.{key}", why)
        layout, sampler = backends.layout_of(run), backends.sampler_of(run, self._usual)
        lock, packages = backends.training_environment(run.backend, self._usual.device, sampler)
        fast_path = run.backend == "trl" and (self._usual.fast_path if run.fast_path is None else run.fast_path)
        own = {"fast_path": fast_path, "gpus": self._usual.gpus * (layout.ranks + layout.teachers), "sampler": sampler}
        runtime, job = self._place(task, run.backend, (lock, packages + extras), code, **own)
        return Place(runtime, job | {"ray_address": self._pipeline.ray_address if run.backend == "verl" else None})

    def _place(
        self, task: Task, backend: Backend, needs: backends.Environment, code: Iterable[UserCode], **own: Any
    ) -> Place:
        chosen, (lock, packages) = self._containers.choose(backend, code), needs
        image, why = (None, chosen) if isinstance(chosen, str) else (chosen, None)
        lock = image.lock if image else lock
        if task.images:  # With torchvision, transformers takes another image processor.
            packages += ("pillow", "torchvision") if environment.has("torchvision", lock) else ("pillow",)
        software, container = environment.versions(packages, lock), image and image.definition
        own |= {"vision": bool(task.images), "software": software, "container": container}
        return Place(self._usual.model_copy(update=own), {"environment": lock, "image": image, "why_no_image": why})
