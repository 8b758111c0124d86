"""Finds the settings of a run that its backend cannot honour, for the placer."""

from collections.abc import Iterator
from itertools import count
from math import ceil, lcm

from tuneproof.config.pipeline import Pipeline, Task
from tuneproof.methods.registry import METHODS
from tuneproof.methods.spec import Run
from tuneproof.runtime import backends
from tuneproof.runtime.backends import BACKENDS, Feature
from tuneproof.runtime.devices import visible_cards
from tuneproof.stages.recipes import GpuLayout, Runtime

Refusal = tuple[str, str]
"""A refusal is the key that cannot be honoured, and the reason with its remedy."""


def refusals(pipeline: Pipeline, run: Run, task: Task, runtime: Runtime, layout: GpuLayout) -> Iterator[Refusal]:
    """Yield what is wrong with training `run` on `task` in `runtime`."""
    backend, method = BACKENDS[run.backend], METHODS[run.method]
    unsupported = f"this is not supported on {backend.name}"
    if backend.name not in method.backends:
        yield "backend", f'{unsupported}: {method.name.upper()}. Set `backend = "{method.backends[0]}"`.'
    for option in method.options:
        if option.is_used(run) and backend.name not in option.backends:
            yield option.key, f"{unsupported}: {option.title}. {option.remedy}."
    for feature in _features_used(pipeline, run, task):
        if feature not in backend.features:
            yield feature.key, f"{unsupported}: {feature.title}. {feature.remedy}."
    yield from _idle_cards(run, layout)
    if layout.nodes > 1 and not pipeline.ray_address:
        yield "nodes", "several nodes need a running Ray cluster. Set `ray_address` at the top of the file."
    if pipeline.device != "auto":  # A device that the user named is taken on trust.
        return
    needed, is_remote = layout.ranks + layout.teachers, backend.runs_on_ray and pipeline.ray_address
    if is_remote and not runtime.gpus:
        remedy = 'Set `device = "cuda"` or "cpu".'
        yield "backend", f"no GPU is here, so it would train on the CPUs of `ray_address`. {remedy}"
    if not is_remote and needed > 1 and 0 < (cards := visible_cards()) < needed:
        yield "gpus", f"it needs {needed} GPUs, and {cards} are visible here. Lower `gpus`, or set `ray_address`."


def _features_used(pipeline: Pipeline, run: Run, task: Task) -> list[Feature]:
    is_used = {
        backends.IMAGES: task.images,
        backends.STRUCTURED_OUTPUT: task.constraint and run.samples,
        backends.NF4: pipeline.quantization,
        backends.TOKEN_TREE: run.fast_path,
        backends.SEVERAL_GPUS: (run.gpus or 1) > 1,
        backends.SEQUENCE_PARALLELISM: run.sequence_parallel > 1,
        backends.SEVERAL_NODES: run.nodes > 1,
    }
    return [feature for feature in is_used if is_used[feature]]


def _idle_cards(run: Run, layout: GpuLayout) -> Iterator[Refusal]:
    if layout.ranks < 1:
        yield "gpus", f"on {run.backend} the teacher needs a GPU of its own. Set `gpus = 2` or more."
        return
    cards = f"{layout.ranks} GPUs, beside the teacher's," if layout.teachers else f"{layout.ranks} GPUs"
    for key, parts in {"nodes": layout.nodes, "sequence_parallel": layout.sequence_parallel}.items():
        if layout.ranks % parts:
            multiple = lcm(layout.nodes, layout.sequence_parallel)
            enough = ceil(layout.ranks / multiple) * multiple + layout.teachers
            yield key, f"{cards} do not divide by {parts}. Set `gpus = {enough}`."
            return
    replicas, rows = layout.ranks // layout.sequence_parallel, run.batch_size * run.rows_per_prompt
    if rows % replicas:
        size = next(size for size in count(run.batch_size) if size * run.rows_per_prompt % replicas == 0)
        why = f"{rows} rows do not divide among {replicas} ranks, so cards would idle"
        yield "batch_size", f"{why}. Set `batch_size = {size}`."
