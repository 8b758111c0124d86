"""Opens what answers a job's episodes: its tools and environment, its frozen target, or nothing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from tuneproof.recipe.recipes import ClassifierRecipe, CodeRecipe, TargetRecipe
from tuneproof.recipe.stage import Job
from tuneproof.tasks.contract import Moment, Scorer, World
from tuneproof.tasks.graders.built_in import NATURALNESS
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.process import UserProcess
from tuneproof.tasks.user.world import open_world
from tuneproof.workers.target.classifier import Classifier
from tuneproof.workers.target.responding import ModelTarget
from tuneproof.workers.target.world import Conversation, Respond, TargetWorld


@contextmanager
def world_for(job: Job[Any]) -> Iterator[World]:
    with ExitStack() as stack:
        if target := job.recipe.prompting.target:
            turns = job.recipe.decoding.max_turns
            yield TargetWorld(target, turns, _responder(job, target, stack), _scorer(job, target, stack))
        else:
            yield stack.enter_context(open_world(job.world(), job.time_limit))


def _responder(job: Job[Any], target: TargetRecipe, stack: ExitStack) -> Respond:
    wants_log_probs = NATURALNESS in getattr(job.recipe, "components", ())
    if not isinstance(target.model, CodeRecipe):
        return ModelTarget(job, target, wants_log_probs)
    process = stack.enter_context(closing(UserProcess("target", [job.code[target.model.key]], job.time_limit)))

    def respond(conversations: Sequence[Conversation], moment: Moment) -> Any:
        chats = [[turn.as_chat() for turn in conversation] for conversation in conversations]
        request = {"seed": moment.seed, "conversations": chats, "wants_log_probs": wants_log_probs}
        return process.ask(request, "as the target", job.time_limit * len(chats))

    return respond


def _scorer(job: Job[Any], target: TargetRecipe, stack: ExitStack) -> Scorer:
    if isinstance(target.scorer, ClassifierRecipe):
        return Classifier(job.files["scorer"], target.scorer.label, job.recipe.runtime.device)
    return stack.enter_context(open_scorer(job.locate(target.scorer), job.time_limit))
