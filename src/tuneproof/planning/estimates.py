"""Estimates roughly what a stage will take, for `plan` and a run's warnings, from its models and its data."""

import math
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tuneproof.config.site import THIS_MACHINE, Site
from tuneproof.methods.registry import METHODS
from tuneproof.planning.placement.fit import Fit, fit_of
from tuneproof.planning.placement.memory import MIB, QUESTION_TOKENS, Load, usual_bytes
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.models import cached_folder, config_folder, hub_parameters
from tuneproof.runtime.sizes import ModelSizes, sizes_in
from tuneproof.stages.recipes import (
    GRADING,
    REWARDING,
    EvalRecipe,
    GateRecipe,
    HubModel,
    Prompting,
    Rewarded,
    Runtime,
    ServedModel,
    TeachRecipe,
    TrainRecipe,
    TrialRecipe,
)
from tuneproof.stages.stage import (
    BaselineStage,
    EvalStage,
    ProveStage,
    SamplingStage,
    ScoringStage,
    Stage,
    TeachStage,
    TrainStage,
    TrialStage,
)
from tuneproof.storage import Frozen
from tuneproof.tasks.judge_trial import MOST_ITEMS, REPLIES_PER_ITEM

BYTES_PER_TOKEN, TOKENS_PER_TURN = 3.5, 5
START_SECONDS = 10
PROBE_TOKENS = 256
MOST_GUESSES = 100
"""The chance baseline tries up to this many answers on each item."""
CPU_FLOPS_PER_CORE, GPU_FLOPS = 65e9, 60e12
TRAINING_PASSES = 2.5
"""Training on a token costs as much as this many forward passes."""
DECODING_SECONDS = 0.04
"""One more token of a batch takes this long, beside its arithmetic."""


class Estimate(Frozen):
    tokens: int
    """Those of every prompt and reply, with replies and resampling at their limits."""
    seconds: int | None
    memory_mb: int | None
    """Time and memory are None if the model's config cannot be had."""


class Lengths(NamedTuple):
    """One split's lengths, in tokens. Unless a name says otherwise, they are means."""

    rows: int
    prompt: float
    shared: float
    """All prompts have this part in common."""
    reply: float
    longest_prompt: int
    longest_reply: int


class Estimator:
    def __init__(self, surveys: Surveys, threads: int, site: Site = THIS_MACHINE) -> None:
        self.surveys, self._threads = surveys, threads
        self._lengths, self._sizes = cache(self._measure), cache(_sizes)
        self._card = cache(lambda: (site.card_bytes(), site.has_bf16()))

    def estimate(self, stage: Stage) -> Estimate | None:
        """Return None for a stage that takes no time to speak of."""
        if isinstance(stage, TrialStage | BaselineStage) and stage.runtime:
            return self._judge_alone(stage, stage.runtime)
        if not isinstance(stage, TrainStage | EvalStage | TeachStage):
            return None
        recipe, lengths = stage.recipe, self._prompted_lengths(stage)
        turn = (recipe.max_new_tokens or lengths.reply) + _target_tokens(recipe.prompting)
        reply = turn * (recipe.decoding.max_turns if recipe.decoding else 1)
        if isinstance(recipe, EvalRecipe):
            prompts, samples = lengths.rows, 1 + (max(recipe.pass_at.k) if recipe.pass_at else 0)
            samples += _leaves(recipe, recipe.tree.width) if recipe.tree else 0
            batches, passes = math.ceil(prompts / 32), 1.0 + bool(recipe.pass_at)
        elif isinstance(recipe, TeachRecipe):
            prompts, samples = recipe.draw.count if recipe.draw else lengths.rows, recipe.attempts
            batches, passes = math.ceil(prompts / 32), 1.0
        else:
            settings, batches = recipe.settings, recipe.settings.steps * recipe.settings.most_draws
            prompts, samples = batches * settings.batch_size, settings.rows_per_prompt
            passes, width = METHODS[settings.method].passes_per_token, settings.siblings_per_turn
            samples *= _leaves(recipe, width)
            if settings.most_draws > 1:  # At the most, every draw is whole, and all rows of one are trained on.
                passes = 1 + TRAINING_PASSES / settings.most_draws
        tokens = round(prompts * samples * (lengths.prompt + reply))
        role = REWARDING if isinstance(recipe, Rewarded) and recipe.reward else GRADING
        judged_tokens, judged_flops = self._judging(stage, role, prompts, samples, turn)
        tree_tokens = prompts * (lengths.prompt - lengths.shared + reply * samples**0.5) + batches * lengths.shared
        if not (load := self._load(stage)):
            return Estimate(tokens=tokens + judged_tokens, seconds=None, memory_mb=None)
        size, *others = (sizes.parameters if sizes else 0 for sizes in load.models)
        frozen = sum(others)
        flops = 2 * (size * passes + frozen) * (tree_tokens if recipe.runtime.fast_path else tokens)
        if isinstance(stage, TrainStage):  # Only its teacher reads the shots.
            shots = self._shot_tokens(stage)
            flops += (
                2 * frozen * shots * (batches if _shares_its_shots(stage) and recipe.runtime.fast_path else prompts)
            )
            tokens += round(prompts * shots)
        tokens, flops = tokens + judged_tokens, flops + judged_flops
        decoding_seconds = DECODING_SECONDS * batches * (recipe.max_new_tokens or 0)
        seconds = START_SECONDS + flops / self._flops(recipe.runtime) + decoding_seconds
        once = self.estimate(stage.validation) if isinstance(stage, TrainStage) and stage.validation else None
        if once and isinstance(recipe, TrainRecipe) and recipe.validation:
            times = 1 + math.ceil(recipe.settings.steps / recipe.validation.every)
            tokens, seconds = tokens + times * once.tokens, seconds + times * ((once.seconds or 0) - START_SECONDS)
        return Estimate(tokens=tokens, seconds=round(seconds), memory_mb=usual_bytes(load) // MIB)

    def _judge_alone(self, stage: ScoringStage, runtime: Runtime) -> Estimate:
        """Estimate a judge's trial, or a baseline that it grades."""
        lengths = self._lengths(stage.inputs["data"])
        items, replies = lengths.rows, 1
        if isinstance(stage.recipe, TrialRecipe):
            items = min(MOST_ITEMS, sum(self.surveys[data].size for data in stage.inputs.values()))
            replies = REPLIES_PER_ITEM
        elif stage.label.run == "chance":
            replies = min(MOST_GUESSES, len(self.surveys[stage.inputs["answers"]].golds))
        tokens, flops = self._judging(stage, GRADING, items, replies, lengths.reply)
        if not (load := self._load(stage)):
            return Estimate(tokens=tokens, seconds=None, memory_mb=None)
        seconds = round(START_SECONDS + flops / self._flops(runtime))
        return Estimate(tokens=tokens, seconds=seconds, memory_mb=usual_bytes(load) // MIB)

    def _judging(self, stage: ScoringStage, role: str, items: int, replies: int, reply: float) -> tuple[int, float]:
        """Return the tokens that a judge reads if nothing is cached, and its arithmetic on this machine."""
        if not (judge := stage.recipe.judges.get(role)):
            return 0, 0.0
        lengths = self._lengths(stage.inputs["data"])
        context = lengths.prompt + (lengths.reply if judge.references else 0)
        tokens = items * replies * (QUESTION_TOKENS + context + reply)
        sizes = None if isinstance(judge.model, ServedModel) else self._sizes(stage.files.get(role) or judge.model)
        # A tree holds an item's context once. Without one, a question is read once for each verdict.
        on_tree = items * (context + replies * (reply + QUESTION_TOKENS / 4))
        computed = on_tree if stage.runtime and stage.runtime.fast_path else 2 * tokens
        return round(tokens), 2 * (sizes.parameters if sizes else 0) * computed

    def fit(self, stage: Stage) -> Fit | None:
        """Return None for a stage that takes no card, or has a model of unknown size."""
        is_on_a_cluster = isinstance(stage, TrainStage) and stage.ray_address and stage.recipe.runtime.gpus
        if not ((stage.gpus or is_on_a_cluster) and (load := self._load(stage))):
            return None
        card, has_bf16 = self._card()
        return fit_of(load, None if is_on_a_cluster else card, has_bf16)  # A Ray cluster has its own cards.

    def sizes_of(self, stage: Stage) -> ModelSizes | None:
        return load.model if (load := self._load(stage)) else None

    def weight_bytes(self, stage: Stage) -> int | None:
        """Return what the weights of the stage's local models take, unquantised, or None if a size is unknown."""
        if not (load := self._load(stage)):
            return None
        return sum(model.weight_bytes(load.precision) for model in (*load.models, load.judge) if model)

    def _load(self, stage: Stage) -> Load | None:
        local = {role: model for role, model in stage.recipe.models.items() if not isinstance(model, ServedModel)}
        places = {role: stage.files.get(role) or model for role, model in local.items()}
        sizes = {role: self._sizes(place) for role, place in places.items()}
        if None in sizes.values() or not (runtime := stage.runtime):
            return None
        judges = filter(None, map(sizes.get, stage.recipe.judges))
        probe = Load(
            device=runtime.device,
            precision=runtime.precision,
            quantization=runtime.quantization,
            sampler=runtime.sampler,
            fast_path=runtime.fast_path and not runtime.vision,
            model=sizes.get("model"),
            teacher=sizes.get("teacher"),
            target=sizes.get("target"),
            classifier=sizes.get("scorer"),
            judge=max(judges, key=lambda judge: judge.parameters, default=None),
            prompt_tokens=PROBE_TOKENS,
        )
        if isinstance(stage, ProveStage):
            return probe
        if not isinstance(stage, SamplingStage):  # Its only model is a judge.
            lengths = self._lengths(stage.inputs["data"])
            return probe._replace(prompt_tokens=lengths.longest_prompt, max_new_tokens=lengths.longest_reply)
        recipe = stage.recipe
        lengths, turns = self._prompted_lengths(stage), recipe.decoding.max_turns if recipe.decoding else 1
        answers = _target_tokens(recipe.prompting) * (turns - 1)
        load = probe._replace(
            prompts=lengths.rows,
            prompt_tokens=lengths.longest_prompt + (answers if recipe.max_new_tokens else lengths.longest_reply),
            shared_tokens=int(lengths.shared),
            max_new_tokens=recipe.max_new_tokens or 0,
            turns=turns,
        )
        if isinstance(recipe, EvalRecipe):
            return load._replace(rows_per_prompt=1 + (max(recipe.pass_at.k) if recipe.pass_at else 0))
        if isinstance(recipe, GateRecipe):
            return load._replace(prompts=recipe.prompts, rows_per_prompt=recipe.group_size)
        if isinstance(recipe, TeachRecipe) and recipe.reward:
            return load._replace(rows_per_prompt=recipe.attempts)
        if isinstance(recipe, TrainRecipe):
            return load._replace(
                prompt_tokens=load.prompt_tokens + self._shot_tokens(stage),
                prompts=recipe.settings.batch_size,
                rows_per_prompt=recipe.settings.rows_per_prompt * _leaves(recipe, recipe.settings.siblings_per_turn),
                lora_rank=recipe.lora.rank,
                teacher_shares_weights=places.get("teacher") == places["model"],
                is_sharded=BACKENDS[recipe.backend].runs_on_ray,
                ranks=recipe.layout.ranks,
                sequence_parallel=recipe.layout.sequence_parallel,
                has_critic=recipe.settings.has_critic,
            )
        return load

    def _prompted_lengths(self, stage: SamplingStage) -> Lengths:
        """Return the lengths of the stage's data, with any shots that its own model reads before each prompt."""
        lengths = self._lengths(stage.inputs["data"])
        surveys = [self.surveys[data] for data in {stage.inputs["data"], stage.inputs.get("unlabelled")} if data]
        rows = sum(survey.prompts if stage.recipe.prompting.pools_references else survey.size for survey in surveys)
        added = 0 if isinstance(stage, TrainStage) else self._shot_tokens(stage)
        return lengths._replace(
            rows=rows,
            prompt=lengths.prompt + added,
            shared=lengths.shared + (added if _shares_its_shots(stage) else 0),
            longest_prompt=lengths.longest_prompt + added,
        )

    def _shot_tokens(self, stage: SamplingStage) -> int:
        if not (stage.prompt and stage.prompt.shots):
            return 0
        lengths = self._lengths(stage.inputs["data"])
        return round(stage.prompt.shots.count * (lengths.prompt - lengths.shared + lengths.reply + TOKENS_PER_TURN))

    def _flops(self, runtime: Runtime) -> float:
        return GPU_FLOPS if runtime.gpus else CPU_FLOPS_PER_CORE * self._threads**0.6

    def _measure(self, data: Path) -> Lengths:
        sample = self.surveys[data].sample
        prompts = ["".join(message.content for message in example.messages).encode() for example in sample]
        common = next((i for i, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1), 0)
        template = TOKENS_PER_TURN * (1 + len(sample[0].messages))
        replies = [len(example.target.encode()) for example in sample]
        return Lengths(
            rows=self.surveys[data].size,
            prompt=fmean(map(len, prompts)) / BYTES_PER_TOKEN + template,
            shared=common / BYTES_PER_TOKEN + template - TOKENS_PER_TURN,
            reply=fmean(replies) / BYTES_PER_TOKEN + 1,
            longest_prompt=math.ceil(max(map(len, prompts)) / BYTES_PER_TOKEN) + template,
            longest_reply=math.ceil(max(replies) / BYTES_PER_TOKEN) + 1,
        )


def _shares_its_shots(stage: SamplingStage) -> bool:
    """Shots that a seed draws are the same for all items, so the token tree reads them once."""
    return bool(stage.prompt and stage.prompt.shots and stage.prompt.shots.seed is not None)


def _target_tokens(prompting: Prompting) -> int:
    return prompting.target.max_new_tokens if prompting.target else 0


def _leaves(recipe: TrainRecipe | EvalRecipe, width: int) -> int:
    return width ** (recipe.decoding.max_turns if recipe.prompting.target and recipe.decoding else 1)


def _sizes(model: Path | HubModel) -> ModelSizes | None:
    """Of a model that is not here yet, this downloads only the config."""
    if isinstance(model, Path):
        return sizes_in(model)
    if folder := cached_folder(model):
        return sizes_in(folder)
    return sizes_in(folder, hub_parameters(model)) if (folder := config_folder(model)) else None
