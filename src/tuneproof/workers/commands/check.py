"""The part of `tuneproof check` that needs the tokenizer or the model. Arguments: PROMPTS TURNS JOB...

For an evaluation's job it shows how the task is rendered. For a GRPO run's, it samples PROMPTS groups.
"""

import os
import re
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers.utils import logging

from tuneproof.data.example import read_examples
from tuneproof.errors import Exit, InputError
from tuneproof.methods.grpo import Grpo, rewards_varied_within_groups
from tuneproof.proof.evidence import ADAPTER, Request, RewardGroup, Step
from tuneproof.proof.thresholds import Thresholds
from tuneproof.stages.job import Job, Stage
from tuneproof.stages.recipes import EvalRecipe, TrainRecipe
from tuneproof.streams import harmless, tolerate_any_locale
from tuneproof.tasks.user.environment import open_environment
from tuneproof.workers.models.loading import load_adapter
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.process import ENVIRONMENT
from tuneproof.workers.rollouts.engine import LocalEngine
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.completions import matcher_for
from tuneproof.workers.sampling.samplers import LocalSampler
from tuneproof.workers.stages.gate import sample_groups

MEASURED, SHOWN_SAMPLES = 200, 3
REPEATED = re.compile(r"(<[^<>]+>)\1{3,}")


def say(text: str, indent: int = 2) -> None:
    print("\n".join(" " * indent + line for line in harmless(text).split("\n")), flush=True)


def marked(row: TokenRow, renderer: Renderer) -> str:
    """The row's text, with what carries loss in double brackets."""
    parts = []
    for is_scored, pairs in groupby(zip(row.mask(), row.ids, strict=True), key=lambda pair: pair[0]):
        text = renderer.tokenizer.decode([token for _, token in pairs])
        parts.append(f"[[{text}]]" if is_scored else text)
    return REPEATED.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])} ", "".join(parts))


def show_rendering(job: Job[EvalRecipe], all_turns: bool) -> None:
    recipe, examples = job.recipe, read_examples(job.inputs["data"])
    with open_environment(job.environment_code(), job.time_limit) as world:
        prompt_builder = PromptBuilder(
            Renderer.load(job.files["model"], recipe.runtime.vision), recipe.prompting, world, job.inputs["data"]
        )
        some = [examples[index] for index in range(0, len(examples), -(-len(examples) // MEASURED))]
        say(f"{some[0].place}, as {job.label.model} sees it. In SFT, the text in [[ ]] carries loss:")
        say(marked(prompt_builder.supervised_row(some[0], all_turns), prompt_builder.renderer), indent=4)
        prompts = [len(prompt_builder.prompt(example).ids) for example in some]
    replies = [
        prompt_builder.renderer.reply(turn) for one in some for turn in one.supervised_turns if turn.role == "assistant"
    ]
    say(
        f"In {len(some)} examples, prompts have up to {max(prompts)} tokens and replies up to {max(map(len, replies))}."
    )
    if long := sum(len(reply) > recipe.max_new_tokens for reply in replies):
        say(f"warning: {long} of {len(replies)} replies would be cut off. Raise `max_new_tokens`.")
    if recipe.decoding.constraint:
        matcher = matcher_for(
            recipe.decoding.constraint, prompt_builder.renderer, len(prompt_builder.renderer.tokenizer)
        )
        if odd := sum(matcher.validate_tokens(reply) < len(reply) for reply in replies):
            say(f"warning: {odd} of {len(replies)} replies are not of the form that `constraint` allows.")


def show_signal(job: Job[TrainRecipe], count: int) -> None:
    recipe, settings = job.recipe, job.recipe.settings
    assert isinstance(settings, Grpo)
    engine, parent = LocalEngine(job.files["model"], recipe.runtime, None), job.inputs.get("parent")
    model = load_adapter(engine.model, parent / ADAPTER) if parent else engine.model
    engine.sampler = LocalSampler(model, engine.decode)
    rollouts, rewards = sample_groups(job, engine, count, settings.group_size, settings.temperature)
    cut = [rollout.episode.ending == "truncated" for rollout in rollouts]
    tokens = [
        0 if is_cut and settings.mask_truncated else len(one.row.scored)
        for one, is_cut in zip(rollouts, cut, strict=True)
    ]
    spans = [slice(start, start + settings.group_size) for start in range(0, len(rollouts), settings.group_size)]
    groups = [
        RewardGroup(prompts=1, rewards=rewards[span], tokens=tokens[span], truncated=sum(cut[span])) for span in spans
    ]
    request = Request(method="grpo", steps=1, precision=recipe.runtime.precision, group_size=settings.group_size)
    claim = rewards_varied_within_groups(request, [Step.model_construct(groups=groups)], Thresholds())  # type: ignore[call-arg]
    origin = "its parent" if parent else "the base model" + ", as its parent is not trained yet" * bool(recipe.parent)
    say(f"{job.label.run}, sampled from {origin}: {claim.measured}; {sum(cut)} of {len(cut)} samples cut off.")
    for rollout, reward in list(zip(rollouts, rewards, strict=True))[:SHOWN_SAMPLES]:
        say(f"reward {reward:g}: {rollout.episode.reply!r:.200}", indent=4)
    say(f"GRPO would have no signal from here. {claim.reasons[0]}" if claim.reasons else "GRPO would have signal.")


def main(count: str, turns: str, *job_files: str) -> Exit:
    os.environ.update(ENVIRONMENT)
    tolerate_any_locale()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        for file in job_files:
            job: Any = Stage.read(Path(file))
            if isinstance(job.recipe, EvalRecipe):
                show_rendering(job, all_turns=turns == "all")
            else:
                show_signal(job, int(count))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return Exit.BAD_INPUT
    return Exit.FINE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
