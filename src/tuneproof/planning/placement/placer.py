"""Decides where a stage that loads a model runs: on which device, in which environment or image, with what software."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib import metadata
from typing import Any

from tuneproof.config.pipeline import Pipeline, Task
from tuneproof.config.site import Site
from tuneproof.methods.spec import Run
from tuneproof.planning.placement.refusals import refusals
from tuneproof.planning.placement.samplers import SamplerChoice, SamplerChooser
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver
from tuneproof.runtime import locks, software
from tuneproof.runtime.backends import BACKENDS, EVALUATING_BACKEND, TOKEN_TREE, BackendSpec
from tuneproof.runtime.containers import failure_mark, has_apptainer, own_image
from tuneproof.runtime.devices import choose_device
from tuneproof.runtime.driver import driver_problem
from tuneproof.stages.imports import imported_packages
from tuneproof.stages.placement import Image, Placement
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import GpuLayout, JudgeRecipe, Lora, Runtime, ServedModel
from tuneproof.storage import digest, file_digest
from tuneproof.tasks.user.code import UserCode

NO_APPTAINER = "Apptainer is not installed"
NO_VLLM_IMAGE = "no image has vLLM for a CPU"
REMEDIES = {NO_APPTAINER: "Install Apptainer", NO_VLLM_IMAGE: "Remove `sampler`"}
_distributions_of = cache(metadata.packages_distributions)


Placed = tuple[Runtime, Placement]
"""The runtime can change the result, so it goes into the recipe. The placement only says where things are."""


def gpu_layout(run: Run) -> GpuLayout:
    """Share out a run's GPUs. On Ray, a teacher that scores the samples and is no server takes one of them."""
    has_local_teacher = run.learns_from_teacher_log_probs and isinstance(run.named_teacher, str)
    teachers = int(has_local_teacher and BACKENDS[run.backend].runs_on_ray)
    ranks = run.gpus - teachers if run.gpus else 1
    return GpuLayout(ranks=ranks, teachers=teachers, nodes=run.nodes, sequence_parallel=run.sequence_parallel)


class Placer:
    """Places one pipeline's stages. `code` is the user's code that a stage runs, and `extras` its further packages."""

    def __init__(self, pipeline: Pipeline, resolver: Resolver, samplers: SamplerChooser, site: Site) -> None:
        self._pipeline, self._resolver, self._image_of = pipeline, resolver, cache(self._find_image)
        self._samplers, self._site = samplers, site
        self._is_too_new = cache(partial(driver_problem, in_image=True))
        device, precision = choose_device(pipeline.device, pipeline.precision)
        self._needs_cuda_locks = site.needs_cuda_locks(device)
        self._default = Runtime(
            device=device,
            precision=precision,
            gpus=int(device == "cuda"),
            fast_path=pipeline.fast_path,
            quantization=pipeline.quantization,
            software={},
        )

    def inference(
        self,
        label: Label,
        code: Iterable[UserCode],
        extras: list[str],
        teacher: LocatedModel | None = None,
        may_use_vllm: bool = True,
        weights: Mapping[str, Any] | None = None,
    ) -> Placed:
        """`weights` has the `precision` or `quantization` of a model that is not held as the pipeline's is."""
        runtime = self._default.replace(**weights or {})

        def choose(image: Image | None) -> SamplerChoice:
            return self._samplers.inference(label, runtime, image, teacher) if may_use_vllm else SamplerChoice()

        task, packages = self._pipeline.tasks[label.task], [*software.EVALUATION_PACKAGES, *extras]
        return self._place(task, EVALUATING_BACKEND, runtime, packages, code, choose)

    def training(self, label: Label, run: Run, lora: Lora, code: Iterable[UserCode], extras: list[str]) -> Placed:
        backend, layout, default = BACKENDS[run.backend], gpu_layout(run), self._default
        task = self._pipeline.tasks[label.task]
        wants_the_tree = default.fast_path if run.fast_path is None else run.fast_path
        runtime = default.replace(
            fast_path=wants_the_tree and TOKEN_TREE in backend.features,
            gpus=default.gpus * (layout.ranks + layout.teachers),
        )
        for key, why in refusals(self._pipeline, run, task, runtime, layout):
            raise self._resolver.error(f"runs.{label.run}.{key}", why)
        choose = partial(self._samplers.training, label, runtime, run=run, lora=lora)
        return self._place(task, backend, runtime, [*backend.packages, *extras], code, choose)

    def judging(self, label: Label, judge: JudgeRecipe, extras: list[str]) -> Placed:
        """Place a stage whose only model is a judge. For a served one, it takes no card."""
        runtime, placement = self.inference(label, [], [], may_use_vllm=False)
        for package in [package for package in extras if not software.has(package, placement.venv)]:
            why = f"{label.run!r} needs {package}, which the judge's environment lacks. Remove it."
            raise self._resolver.error(f"tasks.{label.task}.baseline", why)
        gpus = 0 if isinstance(judge.model, ServedModel) else runtime.gpus
        versions = runtime.software | software.versions(extras, placement.venv)
        return runtime.of_a_helper().replace(gpus=gpus, software=versions), placement

    def _place(
        self,
        task: Task,
        backend: BackendSpec,
        runtime: Runtime,
        packages: list[str],
        code: Iterable[UserCode],
        choose_sampler: Callable[[Image | None], SamplerChoice],
    ) -> Placed:
        chosen = self._choose_image(backend, code)
        image, why_no_image = (None, chosen) if isinstance(chosen, str) else (chosen, None)
        choice = choose_sampler(image)
        venv = backend.venv(runtime.device, "vllm" if choice.loads_vllm else "transformers")
        lock = backend.lock(runtime.device) if image or self._needs_cuda_locks else venv
        if choice.loads_vllm:
            packages.append("vllm")
        if runtime.quantization:
            if not software.has("bitsandbytes", lock):
                remedy = f"{software.INSTALL_BITSANDBYTES}, or remove this key."
                raise self._resolver.error("quantization", f"it asks for 4-bit weights. {remedy}")
            packages.append("bitsandbytes")
        if task.images:  # With torchvision, transformers takes another image processor.
            packages += ["pillow", "torchvision"] if software.has("torchvision", lock) else ["pillow"]
        runtime = runtime.replace(
            sampler=choice.sampler,
            vision=bool(task.images),
            software=software.versions(packages, lock),
            container=image.definition if image else None,
        )
        return runtime, Placement(
            venv=lock,
            image=image,
            why_no_image=why_no_image,
            vllm_needs=choice.vllm_needs,
            why_no_vllm=choice.why_no_vllm,
            is_on_a_cluster=self._site.is_cluster,
        )

    def _choose_image(self, backend: BackendSpec, code: Iterable[UserCode]) -> Image | str:
        """Return the image for a stage that runs `code`, or the reason why it has none."""
        if self._pipeline.container == "none":
            return '`container` is "none"'
        image, is_demanded = self._image_of(backend), self._pipeline.container == "apptainer"
        if isinstance(image, str) and is_demanded:
            raise self._resolver.error("container", f"an image is demanded, but {image}. {REMEDIES[image]}.")
        if isinstance(image, str) or is_demanded:
            return image
        if not image.file.exists() and failure_mark(image).exists():
            return f"the image could not be made (to try again, remove {failure_mark(image)})"
        if backend.runs_on_ray and self._pipeline.ray_address:
            return "the Ray cluster runs outside the image"
        if backend.name not in self._pipeline.container_images and (why := _needs_the_host(code, image.lock)):
            return why
        uses_our_cards = self._default.device == "cuda" and not self._site.is_cluster
        if uses_our_cards and backend.name not in self._pipeline.container_images and self._is_too_new(image.lock):
            return "the driver or a card is too old for the image's torch"
        return image.replace(is_optional=True)

    def _find_image(self, backend: BackendSpec) -> Image | str:
        lock, named = backend.lock(self._default.device), self._pipeline.container_images.get(backend.name)
        if not has_apptainer():
            return NO_APPTAINER
        if (self._pipeline.sampler, self._default.device) == ("vllm", "cpu"):
            return NO_VLLM_IMAGE
        if named is None:
            return own_image(lock)
        if "://" in named:
            file = locks.root() / f"pulled-{digest(named)[:12]}.sif"
            return Image(lock=lock, definition=digest(named), file=file, address=named)
        file = self._resolver.user_file(f"container_images.{backend.name}", named)
        return Image(lock=lock, definition=file_digest(file), file=file)


def _needs_the_host(user_code: Iterable[UserCode], lock: str) -> str | None:
    """Return why this code might fail in our image. It must not start to fail just because Apptainer was installed."""
    for code in user_code:
        if code.sandboxed or not code.main:
            return "the task runs programs of the host"
        if code.packaged:
            return f"the image lacks {code.packaged.library}"
        files = [path for path in (code.main, *code.files.values()) if path.suffix == ".py"]
        for package in sorted({package for file in files for package in imported_packages(file)} - {"tuneproof"}):
            providers = _distributions_of().get(package, [])
            is_from_outside = providers or package in code.packages
            if is_from_outside and not any(software.is_for_workers(name, lock) for name in providers):
                return f"{code.main.name} imports {package}, which the image may lack"
    return None
