"""What each backend can honour. Planning refuses the rest, and the table in docs/backends.md is printed from here."""

from collections.abc import Callable, Iterator
from itertools import count
from math import lcm
from typing import NamedTuple

from tuneproof.recipe import locked
from tuneproof.recipe.environment import TRAINING_PACKAGES, VERL_PACKAGES, visible_cards
from tuneproof.recipe.pipeline import AnyRun, DpoRun, OpdRun, Pipeline, PpoRun, Task
from tuneproof.recipe.recipes import Backend, Layout, Runtime, Sampler

TRL, TRL_VLLM, VERL = COLUMNS = ("trl", 'trl, `sampler = "vllm"`', "verl")
Environment = tuple[str | None, tuple[str, ...]]
"""The lock whose environment runs a stage, or None for tuneproof's own, and the packages that shape its result."""


class Feature(NamedTuple):
    title: str
    key: str
    is_used: Callable[[AnyRun, Task], object]
    supported: tuple[str, ...]
    remedy: str = ""


ON_TRL = 'Set `backend = "trl"` and `sampler = "transformers"`'
ON_VERL = 'Set `backend = "verl"`, or remove it'
FEATURES = [
    Feature("SFT, GRPO and OPD, warm starts, KL, resuming", "method", lambda run, task: True, COLUMNS),
    Feature(
        "DPO and IPO", "backend", lambda run, task: isinstance(run, DpoRun), (TRL, TRL_VLLM), 'Set `backend = "trl"`'
    ),
    Feature("PPO", "backend", lambda run, task: isinstance(run, PpoRun), (VERL,), ON_VERL),
    Feature(
        "Tools, environments, targets, stop strings, thinking, any reward", "method", lambda run, task: True, COLUMNS
    ),
    Feature("Images", "backend", lambda run, task: task.images, (TRL,), ON_TRL),
    Feature("Structured output", "backend", lambda run, task: task.constraint and run.samples, (TRL,), ON_TRL),
    Feature(
        "OPD over the whole vocabulary",
        "estimator",
        lambda run, task: isinstance(run, OpdRun) and run.estimator == "full",
        (TRL, TRL_VLLM),
        'Set `estimator = "sampled"`',
    ),
    Feature("Other tokenizers, served teachers, demonstrations, gates", "method", lambda run, task: True, COLUMNS),
    Feature(
        "OPD at another temperature than 1",
        "temperature",
        lambda run, task: isinstance(run, OpdRun) and run.temperature != 1,
        (TRL, TRL_VLLM),
        "Set `temperature = 1.0`",
    ),
    Feature("The token tree", "fast_path", lambda run, task: run.fast_path, (TRL, TRL_VLLM), "Remove `fast_path`"),
    Feature("Several GPUs", "gpus", lambda run, task: (run.gpus or 1) > 1, (VERL,), ON_VERL),
    Feature("Sequence parallelism", "sequence_parallel", lambda run, task: run.sequence_parallel > 1, (VERL,), ON_VERL),
    Feature("Several nodes", "nodes", lambda run, task: run.nodes > 1, (VERL,), ON_VERL),
]


def support_table() -> str:
    marks = [[one.title, *("yes" if name in one.supported else "no" for name in COLUMNS)] for one in FEATURES]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [["", *COLUMNS], ["---"] * 4, *marks])


def layout_of(run: AnyRun) -> Layout:
    """On verl, a teacher that is no server takes one of the run's GPUs."""
    teachers = int(run.backend == "verl" and isinstance(run, OpdRun) and isinstance(run.teacher, str))
    ranks = (run.gpus or 1 + teachers) - teachers
    return Layout(ranks=ranks, teachers=teachers, nodes=run.nodes, sequence_parallel=run.sequence_parallel)


def sampler_of(run: AnyRun, evaluator: Runtime) -> Sampler:
    if not run.samples:
        return "transformers"
    return "vllm" if run.backend == "verl" and evaluator.device == "cuda" else evaluator.sampler


def evaluation_environment(sampler: Sampler) -> Environment:
    return ("trl-cuda", ("vllm",)) if sampler == "vllm" else (locked.for_trainers(), ())


def training_environment(backend: Backend, device: str, sampler: Sampler) -> Environment:
    lock, sampling = evaluation_environment(sampler)
    if backend == "verl":
        return "verl-cuda" if device == "cuda" else "verl", VERL_PACKAGES + sampling
    return lock, TRAINING_PACKAGES + sampling


def refusals(pipeline: Pipeline, run: AnyRun, task: Task, evaluator: Runtime) -> Iterator[tuple[str, str]]:
    """Each key of the run that cannot be honoured, and why."""
    sampler = sampler_of(run, evaluator)
    column = VERL if run.backend == "verl" else TRL_VLLM if sampler == "vllm" else TRL
    for feature in FEATURES:
        if column not in feature.supported and feature.is_used(run, task):
            yield feature.key, f"this is not supported on {column}: {feature.title}. {feature.remedy}."
    if sampler == "vllm" and evaluator.precision != "bf16":
        yield "backend", 'on a GPU it samples with vLLM, whose LoRA needs half precision. Set `precision = "bf16"`.'
    layout = layout_of(run)
    yield from _idle_cards(run, layout)
    if layout.nodes > 1 and not pipeline.ray_address:
        yield "nodes", "several nodes need a running Ray cluster. Set `ray_address` at the top of the file."
    needed = layout.ranks + layout.teachers
    is_guessed, is_remote = pipeline.device == "auto", run.backend == "verl" and pipeline.ray_address
    if is_guessed and is_remote and not evaluator.gpus:
        yield (
            "backend",
            'no GPU is here, so it would train on the CPUs of `ray_address`. Set `device = "cuda"` or "cpu".',
        )
    if is_guessed and not is_remote and needed > 1 and 0 < (cards := visible_cards()) < needed:
        yield "gpus", f"it needs {needed} GPUs, and {cards} are visible here. Lower `gpus`, or set `ray_address`."


def _idle_cards(run: AnyRun, layout: Layout) -> Iterator[tuple[str, str]]:
    if layout.ranks < 1:
        yield "gpus", "on verl the teacher needs a GPU of its own. Set `gpus = 2` or more."
        return
    cards = f"{layout.ranks} GPUs" + ", beside the teacher's," * layout.teachers
    for key, parts in {"nodes": layout.nodes, "sequence_parallel": layout.sequence_parallel}.items():
        if layout.ranks % parts:
            multiple = lcm(layout.nodes, layout.sequence_parallel)
            enough = -(-layout.ranks // multiple) * multiple + layout.teachers
            yield key, f"{cards} do not divide by {parts}. Set `gpus = {enough}`."
            return
    replicas, group = layout.ranks // layout.sequence_parallel, run.rows_per_prompt
    if (rows := run.batch_size * group) % replicas:
        size = next(size for size in count(run.batch_size) if size * group % replicas == 0)
        why = f"{rows} rows do not divide among {replicas} ranks, so cards would idle"
        yield "batch_size", f"{why}. Set `batch_size = {size}`."


def sampler_refusal(pipeline: Pipeline, evaluator: Runtime) -> str | None:
    """Why vLLM cannot evaluate this pipeline, if it is asked to."""
    if evaluator.sampler != "vllm":
        return None
    if (evaluator.device, evaluator.precision) != ("cuda", "bf16"):
        return 'vLLM needs `device = "cuda"` and `precision = "bf16"`. Set both, or remove this key.'
    for name, task in pipeline.tasks.items():
        if task.images or task.constraint:
            return f"tasks.{name} has images or a constraint, which are not passed to vLLM. Remove this key."
    return None


if __name__ == "__main__":
    print(support_table(), end="")
