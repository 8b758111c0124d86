"""Estimates roughly what a stage will take, for `plan`, from the model's size and the data's length."""

import json
import math
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tuneproof.methods.registry import METHODS
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.models import cached_folder
from tuneproof.stages.job import Stage
from tuneproof.stages.recipes import AnyModel, EvalRecipe, HubModel, Runtime, ServedModel, TrainRecipe
from tuneproof.storage import Frozen

BYTES_PER_TOKEN, TOKENS_PER_TURN = 3.5, 5
START_SECONDS, LIBRARY_MB = 10, 700
CPU_FLOPS_PER_CORE, GPU_FLOPS = 65e9, 60e12
DECODING_SECONDS = 0.04
"""One more token of a batch takes this long, beside its arithmetic."""


class Estimate(Frozen):
    tokens: int
    """This counts every prompt and reply, with replies at their limit."""
    seconds: int | None
    memory_mb: int | None
    """Time and memory are None until the model has been downloaded."""


class Lengths(NamedTuple):
    """These are one split's mean lengths, in tokens."""

    rows: int
    prompt: float
    shared: float
    """All prompts have this part in common."""
    target: float


class Estimator:
    def __init__(self, surveys: Surveys, threads: int) -> None:
        self._surveys, self._threads = surveys, threads
        self._lengths = cache(self._measure)

    def estimate(self, stage: Stage) -> Estimate | None:
        """Return None for a stage that takes no time to speak of."""
        recipe = stage.recipe
        if not isinstance(recipe, TrainRecipe | EvalRecipe):
            return None
        lengths = self._lengths(stage.inputs["data"])
        turn = (recipe.max_new_tokens or lengths.target) + (recipe.target.max_new_tokens if recipe.target else 0)
        reply = turn * (recipe.decoding.max_turns if recipe.decoding else 1)
        if isinstance(recipe, EvalRecipe):
            prompts, samples = lengths.rows, 1 + (max(recipe.pass_at.k) if recipe.pass_at else 0)
            samples += _leaves(recipe, recipe.tree.width) if recipe.tree else 0
            batches, passes = math.ceil(prompts / 32), 1.0 + bool(recipe.pass_at)
        else:
            settings, batches = recipe.settings, recipe.settings.steps
            prompts, samples = batches * settings.batch_size, settings.rows_per_prompt
            passes, width = METHODS[settings.method].passes_per_token, settings.siblings_per_turn
            samples *= _leaves(recipe, width)
        tokens = round(prompts * samples * (lengths.prompt + reply))
        tree_tokens = prompts * (lengths.prompt - lengths.shared + reply * samples**0.5) + batches * lengths.shared
        sizes = [_size(stage, role, model) for role, model in stage.models().items()]
        if None in sizes:
            return Estimate(tokens=tokens, seconds=None, memory_mb=None)
        size, frozen = sizes[0] or 0, sum(filter(None, sizes[1:]))
        flops = 2 * (size * passes + frozen) * (tree_tokens if recipe.runtime.fast_path else tokens)
        decoding_seconds = DECODING_SECONDS * batches * (recipe.max_new_tokens or 0)
        seconds = START_SECONDS + flops / self._flops(recipe.runtime) + decoding_seconds
        megabytes = (4 if recipe.runtime.precision == "fp32" else 2) / 2**20
        activations = size * megabytes if isinstance(recipe, TrainRecipe) else 0
        memory_mb = LIBRARY_MB + (size + frozen) * megabytes + activations
        return Estimate(tokens=tokens, seconds=round(seconds), memory_mb=round(memory_mb))

    def _flops(self, runtime: Runtime) -> float:
        return GPU_FLOPS if runtime.gpus else CPU_FLOPS_PER_CORE * self._threads**0.6

    def _measure(self, data: Path) -> Lengths:
        sample = self._surveys[data].sample
        prompts = ["".join(message.content for message in example.messages).encode() for example in sample]
        common = next((i for i, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1), 0)
        template = TOKENS_PER_TURN * (1 + len(sample[0].messages))
        return Lengths(
            rows=self._surveys[data].size,
            prompt=fmean(map(len, prompts)) / BYTES_PER_TOKEN + template,
            shared=common / BYTES_PER_TOKEN + template - TOKENS_PER_TURN,
            target=fmean(len(example.target.encode()) for example in sample) / BYTES_PER_TOKEN + 1,
        )


def _leaves(recipe: TrainRecipe | EvalRecipe, width: int) -> int:
    return width ** (recipe.decoding.max_turns if recipe.target and recipe.decoding else 1)


_cached = cache(cached_folder)


def _size(stage: Stage, role: str, model: AnyModel) -> int | None:
    if isinstance(model, ServedModel):
        return 0
    folder = stage.files.get(role) or (_cached(model) if isinstance(model, HubModel) else None)
    return (folder and _parameters(folder)) or None


@cache
def _parameters(folder: Path) -> int:
    """Count the parameters from the headers of the weight files. A damaged file gives 0."""
    total = 0
    for path in folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            try:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
            except ValueError:
                return 0
        total += sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
    return total
