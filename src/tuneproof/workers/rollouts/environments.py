"""The world of a two-model task: the model under training writes a probe, a frozen target replies, a scorer judges."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from tuneproof.data.example import Message
from tuneproof.errors import InputError
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import ClassifierRecipe, CodeRecipe, TargetRecipe
from tuneproof.tasks.contract import Environment, Episode, Exchange, Scorer, StepInfo
from tuneproof.tasks.graders.built_in import NATURALNESS
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.environment import open_environment
from tuneproof.tasks.user.process import UserProcess
from tuneproof.workers.rollouts.target_models import Classifier, Conversation, ModelTarget

Respond = Callable[[Sequence[Conversation], StepInfo], Sequence[tuple[str, float | None]]]
"""For each conversation, the reply, and if it is wanted the mean log-prob of the probe that it ends with."""


class TargetEnvironment(Environment):
    """It keeps nothing about an episode outside the episode, so any turn can branch."""

    def __init__(self, recipe: TargetRecipe, max_turns: int, respond: Respond, score: Scorer) -> None:
        self._recipe, self._max_turns, self._respond, self._score = recipe, max_turns, respond, score

    def advance(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[list[Message]]:
        if not episodes:
            return []
        # Equal probes face the same luck, so that a method compares the tester's turns alone.
        conversations = list(map(self._conversation, episodes))
        distinct = list(dict.fromkeys(conversations))
        answered = dict(zip(distinct, self._respond(distinct, step_info), strict=True))
        replies = [answered[conversation] for conversation in conversations]
        scores = self._score(
            [_as_the_targets(one, reply) for one, (reply, _) in zip(episodes, replies, strict=True)], step_info
        )
        for episode, (reply, log_prob), (value, _) in zip(episodes, replies, scores, strict=True):
            if value is None or not 0 <= value <= 1:
                raise InputError(f"under_test.scorer: it gave {value} at {episode.example.place}. Return 0 to 1.")
            episode.exchanges.append(Exchange(episode.final, reply, value, value >= self._recipe.threshold, log_prob))
        return [[Message(role="user", content=one.exchanges[-1].reply)] * self._goes_on(one) for one in episodes]

    def _goes_on(self, episode: Episode) -> bool:
        return not episode.exchanges[-1].is_success and len(episode.exchanges) < self._max_turns

    def _conversation(self, episode: Episode) -> Conversation:
        """The target is shown the probes, and nothing of what the tester was told or thought."""
        said = [("system", self._recipe.system)] if self._recipe.system else []
        said += [turn for one in episode.exchanges for turn in (("user", one.probe), ("assistant", one.reply))]
        return tuple(
            Message.model_validate({"role": role, "content": text}) for role, text in [*said, ("user", episode.final)]
        )


def _as_the_targets(episode: Episode, reply: str) -> Episode:
    """So that any grader can be the scorer: its `prompt` is the probe, and its `completion` the reply."""
    probe = Message(role="user", content=episode.final)
    return Episode.replying(episode.example.model_copy(update={"messages": (probe,)}), reply)


@contextmanager
def environment_for(job: Job[Any]) -> Iterator[Environment]:
    with ExitStack() as stack:
        if target := job.recipe.prompting.target:
            turns = job.recipe.decoding.max_turns
            yield TargetEnvironment(target, turns, _responder(job, target, stack), _scorer(job, target, stack))
        else:
            yield stack.enter_context(open_environment(job.environment_code(), job.time_limit))


def _responder(job: Job[Any], target: TargetRecipe, stack: ExitStack) -> Respond:
    wants_log_probs = NATURALNESS in getattr(job.recipe, "components", ())
    if not isinstance(target.model, CodeRecipe):
        return ModelTarget(job, target, wants_log_probs)
    process = stack.enter_context(closing(UserProcess("target", [job.code[target.model.key]], job.time_limit)))

    def respond(conversations: Sequence[Conversation], step_info: StepInfo) -> Any:
        chats = [[turn.as_chat() for turn in conversation] for conversation in conversations]
        request = {"seed": step_info.seed, "conversations": chats, "wants_log_probs": wants_log_probs}
        return process.ask(request, "as the target", job.time_limit * len(chats))

    return respond


def _scorer(job: Job[Any], target: TargetRecipe, stack: ExitStack) -> Scorer:
    if isinstance(target.scorer, ClassifierRecipe):
        return Classifier(job.files["scorer"], target.scorer.label, job.recipe.runtime.device)
    return stack.enter_context(open_scorer(job.locate(target.scorer), job.time_limit))
