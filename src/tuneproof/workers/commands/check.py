"""The part of `tuneproof check` that needs the tokenizer or the model. Arguments: PROMPTS TURNS JOB_FILE

For an evaluation's stage it shows how the task is rendered. For a GRPO run's, it samples PROMPTS groups. A judge
has its trial. Only those two import what loads a model, which takes seconds.
"""

import math
import re
import sys
from itertools import groupby
from pathlib import Path

from transformers.utils import logging

from tuneproof.data.example import read_examples
from tuneproof.errors import Exit, InputError
from tuneproof.methods.grpo import Grpo, rewards_varied_within_groups
from tuneproof.proof.evidence import Request, Step
from tuneproof.proof.thresholds import Thresholds
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import GRADING, CodeRecipe
from tuneproof.stages.stage import EvalStage, TrainStage, TrialStage
from tuneproof.streams import harmless, tolerate_any_locale
from tuneproof.tasks.replies import split_reasoning
from tuneproof.tasks.user.environment import open_environment
from tuneproof.workers.models.call_format import RESULT
from tuneproof.workers.models.chat_template import QUESTION
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.completions import matcher_for

MEASURED, SHOWN_SAMPLES, SHOWN_END = 200, 3, 100
REPEATED = re.compile(r"(<[^<>]+>)\1{3,}")


def say(text: str, indent: int = 2) -> None:
    print("\n".join(" " * indent + line for line in harmless(text).split("\n")), flush=True)


def marked(row: TokenRow, renderer: Renderer) -> str:
    """Return the row's text, with what carries loss in double brackets, and runs of an image's token counted."""
    parts = []
    for is_scored, pairs in groupby(zip(row.mask(), row.ids, strict=True), key=lambda pair: pair[0]):
        text = renderer.tokenizer.decode([token for _, token in pairs])
        parts.append(f"[[{text}]]" if is_scored else text)
    return REPEATED.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])} ", "".join(parts))


def shortened(text: str) -> str:
    """Return the text in quotes. A long one keeps its start and its end, where the answer is."""
    return repr(text if len(text) <= 2 * SHOWN_END else f"{text[:SHOWN_END]} ... {text[-SHOWN_END:]}")


def gets_reasoning(scorer: CodeRecipe) -> bool:
    return bool(scorer.content) and scorer.hides_reasoning == "never"


def graded(reply: str, scorers: list[CodeRecipe]) -> str:
    return reply if all(map(gets_reasoning, scorers)) else split_reasoning(reply)[1]


def show_rendering(stage: EvalStage, all_turns: bool) -> None:
    recipe = stage.recipe
    examples = read_examples(stage.inputs["data"])
    measured = examples[:: math.ceil(len(examples) / MEASURED)]
    with open_environment(stage.environment_code(), stage.time_limit) as environment:
        renderer = Renderer.load(stage.files["model"], recipe.runtime.vision).with_thinking(recipe.prompting.thinking)
        prompt_builder = PromptBuilder(renderer, recipe.prompting, environment, stage.inputs["data"])
        say(f"{measured[0].place}, as {stage.label.model} sees it. In SFT, the text in [[ ]] carries loss:")
        say(marked(prompt_builder.supervised_row(measured[0], all_turns), renderer), indent=4)
        taught = prompt_builder.text(measured[0], renderer.reply(measured[0].supervised_turns[-1]))
        say(f"Of the last reply, {shortened(graded(taught, [recipe.grader]))} is graded.")
        if recipe.decoding.max_turns > 1:  # A template that refuses a second turn fails here, and not in training.
            renderer.bridge([RESULT if environment.tools else QUESTION])
        longest = max(len(prompt_builder.prompt(example).ids) for example in measured)
    turns = [turn for example in measured for turn in example.supervised_turns]
    replies = [renderer.reply(turn) for turn in turns if turn.role == "assistant"]
    say(f"In {len(measured)} examples, prompts have up to {longest} tokens and replies up to {max(map(len, replies))}.")
    if too_long := sum(len(reply) > recipe.max_new_tokens for reply in replies):
        say(f"warning: {too_long} of {len(replies)} replies would be cut off. Raise `max_new_tokens`.")
    if renderer.format.is_closed and (lost := sum(bool(split_reasoning(turn.content)[0]) for turn in turns)):
        remedy = "" if renderer.thinking else " Set `thinking = true`."
        say(f"warning: the prompt leaves no room for a thought, so that of {lost} replies is not taught.{remedy}")
    may_think = renderer.format.opened or (renderer.format.is_learnt and not renderer.format.is_closed)
    if may_think and gets_reasoning(recipe.grader):
        say("warning: if the model thinks, the grader gets its reasoning too. Set `thinking = true` to hide that.")
    if renderer.stop_warning:
        say(f"warning: {renderer.stop_warning}.")
    if recipe.decoding.constraint:
        matcher = matcher_for(recipe.decoding.constraint, renderer, len(renderer.tokenizer))
        if refused := sum(matcher.validate_tokens(reply) < len(reply) for reply in replies):
            say(f"warning: {refused} of {len(replies)} replies are not of the form that `constraint` allows.")


def show_signal(stage: TrainStage, count: int) -> None:
    """Sample `count` groups, and judge them as the proof would judge a training of that one step."""
    from tuneproof.workers.models.reproduction import require_reproduced
    from tuneproof.workers.rollouts.engine import LocalEngine, reload_claim
    from tuneproof.workers.stages.gate import sample_groups
    from tuneproof.workers.training.event_log import consecutive, reward_groups

    settings = stage.recipe.settings
    assert isinstance(settings, Grpo)
    engine = LocalEngine(stage.files["model"], stage.recipe.runtime, parent := stage.inputs.get("parent"))
    origin = "the base model, as its parent is not trained yet" if stage.recipe.parent else "the base model"
    if parent and engine.reload:
        require_reproduced(parent, reload_claim(parent, engine.reload))
        origin = "its parent"
    size = settings.group_size
    rollouts, rewards = sample_groups(stage, engine, count, size, settings.temperature)
    cut = [rollout.is_truncated for rollout in rollouts]
    rows = [rollout.learning_row(settings.mask_truncated) for rollout in rollouts]
    groups = reward_groups(consecutive(len(rows), size), rows, rewards.values, cut)
    request = Request(method=settings.method, steps=1, precision=stage.recipe.runtime.precision, group_size=size)
    step = Step.model_construct(groups=groups, flat_components=rewards.flat_components)  # type: ignore[call-arg]
    claim = rewards_varied_within_groups(request, [step], Thresholds())
    say(f"{stage.label.run}, sampled from {origin}: {claim.measured}; {sum(cut)} of {len(cut)} samples cut off.")
    for rollout, reward in zip(rollouts[:SHOWN_SAMPLES], rewards.values, strict=False):
        raw = engine.renderer.tokenizer.decode(rollout.turns[-1].completion.ids)
        text = graded(rollout.episode.reply, [component.scorer for component in stage.recipe.components.values()])
        say(f"reward {reward:g}: {shortened(text)} is graded, of the raw reply {shortened(raw)}", indent=4)
    say(f"GRPO would have no signal from here. {claim.reasons[0]}" if claim.reasons else "GRPO would have signal.")


def main(count: str, turns: str, job_file: str) -> Exit:
    tolerate_any_locale()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        for stage in Job.read(Path(job_file)).stages:
            if isinstance(stage, EvalStage):
                show_rendering(stage, all_turns=turns == "all")
            elif isinstance(stage, TrialStage):
                from tuneproof.workers.stages.trial import hold_trial

                say(f"{stage.judges[GRADING].key}: the judge passed its trial: {hold_trial(stage)}.")
            elif isinstance(stage, TrainStage):
                show_signal(stage, int(count))
    except InputError as error:
        print(f"error: {harmless(str(error))}", file=sys.stderr)
        return Exit.BAD_INPUT
    return Exit.FINE
