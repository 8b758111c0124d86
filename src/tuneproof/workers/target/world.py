"""The world of a two-model task: the model under training writes a probe, a frozen target replies, a scorer judges."""

from collections.abc import Callable, Sequence

from tuneproof.errors import InputError
from tuneproof.recipe.recipes import TargetRecipe
from tuneproof.tasks.contract import Episode, Exchange, Moment, Scorer, World
from tuneproof.tasks.example import Message

Conversation = tuple[Message, ...]
Respond = Callable[[Sequence[Conversation], Moment], Sequence[tuple[str, float | None]]]
"""For each conversation, the reply, and if it is wanted the mean log-prob of the probe that it ends with."""


class TargetWorld(World):
    """It keeps nothing about an episode outside the episode, so any turn can branch."""

    def __init__(self, recipe: TargetRecipe, max_turns: int, respond: Respond, score: Scorer) -> None:
        self._recipe, self._max_turns, self._respond, self._score = recipe, max_turns, respond, score

    def advance(self, episodes: Sequence[Episode], moment: Moment) -> list[list[Message]]:
        if not episodes:
            return []
        # Equal probes face the same luck, so that a method compares the tester's turns alone.
        conversations = list(map(self._conversation, episodes))
        distinct = list(dict.fromkeys(conversations))
        answered = dict(zip(distinct, self._respond(distinct, moment), strict=True))
        replies = [answered[conversation] for conversation in conversations]
        scores = self._score(
            [_as_the_targets(one, reply) for one, (reply, _) in zip(episodes, replies, strict=True)], moment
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
