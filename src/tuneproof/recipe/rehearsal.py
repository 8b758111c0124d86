"""Plays a task's golds and an empty answer through its world and its scorers, without a model."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from tuneproof.tasks.contract import Episode, Moment, Scorer, World
from tuneproof.tasks.example import Example, Message

BATCH = 64


class Rehearsal(NamedTuple):
    example: Example
    gold: dict[str, float | None]
    empty: dict[str, float | None]
    """By scorer."""
    surprise: str | None
    """What a tool really said, where the demonstration has it say something else."""


def rehearse(examples: Sequence[Example], world: World, scorers: dict[str, Scorer]) -> Iterator[Rehearsal]:
    for start in range(0, len(examples), BATCH):
        batch = [examples[index] for index in range(start, min(start + BATCH, len(examples)))]
        golds, surprises = zip(
            *(_replay(example, Episode.gold(example).turns, world) for example in batch), strict=True
        )
        empties = [_replay(example, [Message(role="assistant", content="")], world)[0] for example in batch]
        gold, empty = ({name: score(own, Moment()) for name, score in scorers.items()} for own in (golds, empties))
        for place, example in enumerate(batch):
            values = ({name: scores[place].value for name, scores in own.items()} for own in (gold, empty))
            yield Rehearsal(example, next(values), next(values), surprises[place])


def _replay(example: Example, turns: Sequence[Message], world: World) -> tuple[Episode, str | None]:
    episode = Episode(example)
    for turn in turns:
        if turn.role == "assistant":
            episode.turns.append(turn)
            if not (answers := world.advance([episode], Moment())[0]):
                break
            episode.turns += answers
    world.finish([episode], Moment())
    said, shown = ([turn.content for turn in own if turn.role == "tool"] for own in (episode.turns, turns))
    return episode, next(
        (real for real, given in zip(said, shown, strict=False) if real.strip() != given.strip()), None
    )


def mean(values: Sequence[float | None]) -> float:
    return fmean([value for value in values if value is not None] or [float("nan")])
