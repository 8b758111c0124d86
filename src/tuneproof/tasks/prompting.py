"""Rewrites a task's prompts as a run with `method = "prompt"` asks, for the eval stage and planning's checks.

Only what the model is shown changes. The example, and so its id and its gold, stay the task's own.
"""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tuneproof.data.cells import CHOICES, LETTERS, as_text, cell, fill, listing, named, template_fields
from tuneproof.data.example import Example, Message
from tuneproof.tasks.prompt_recipe import PromptRecipe, Shots

PROMPT = "prompt"
"""In a template, this stands for the task's own prompt, unless the rows have a column of that name."""
MOST_CONSIDERED = 10_000
OPENERS = ("(", "[", "{", '"', "'", "$", "<", ">")
"""A shot's answer follows its prefill after a space, unless the prefill ends in one of these."""


def draw_shots(shots: Shots, examples: Sequence[Example], images: Path) -> list[Example]:
    """Draw by the seed, and repeat no answer before every other has been shown. `images` holds their images."""
    generator, seen = random.Random(shots.seed), Counter[str]()
    indices = generator.sample(range(len(examples)), min(len(examples), max(MOST_CONSIDERED, shots.count)))
    by_turn = []
    for example in (examples[index] for index in indices):
        by_turn.append((seen[example.answer], example))
        seen[example.answer] += 1
    drawn = [example for _, example in sorted(by_turn, key=lambda pair: pair[0])[: shots.count]]
    generator.shuffle(drawn)

    def located(turn: Message) -> Message:
        return turn.replace(images=tuple(str(images / name) for name in turn.images))

    return [shot.replace(messages=tuple(map(located, shot.messages))) for shot in drawn]


def field_text(example: Example, field: str) -> str | None:
    """Return what `{field}` stands for in this example, or None if it has no such field."""
    if field == CHOICES and example.choices:
        return listing(example.choices)
    for name in (field, *named([field], example.row)):
        if (value := cell(example.row, name, ...)) is not ...:
            return as_text(value)
    return _question(example) if field == PROMPT else None


def _filled(template: str, example: Example) -> str:
    return fill(template, {field: field_text(example, field) or "" for field in template_fields(template)})


def _question(example: Example) -> str:
    """Return the last question, without the options that were listed after it."""
    return example.prompt.removesuffix(listing(example.choices)).rstrip()


class Prompter(NamedTuple):
    recipe: PromptRecipe
    shots: Sequence[Example] = ()

    def messages(self, example: Example) -> list[Message]:
        """Return the system message, then each shot as a question and its reply, and last the example's own turns."""
        turns = self._system_turns(example)
        for shot in self.shots:
            *earlier, reply = shot.supervised_turns
            prefill = self.prefill(shot)
            space = " " if prefill and not prefill.endswith(OPENERS) else ""
            turns += [
                *self._asked_as_a_shot(shot, example),
                *earlier,
                reply.replace(content=prefill + space + reply.content),
            ]
        return turns + self._asked(example)

    def prefill(self, example: Example) -> str:
        return _filled(self.recipe.prefill or "", example)

    def bare_text(self, example: Example) -> str:
        """Return the prompt for the `likelihood` grader: plain text, in the way of lm-evaluation-harness."""

        def asked(item: Example) -> str:
            question = _filled(self.recipe.template, item) if self.recipe.template else _question(item)
            return f"{question} {self.prefill(item)}".rstrip()

        solved = [f"{asked(shot)} {shot.choices[LETTERS.index(shot.answer)]}" for shot in self.shots]
        system = [turn.content for turn in self._system_turns(example)]
        return "\n\n".join(filter(None, [*system, *solved, asked(example)]))

    def _system_turns(self, example: Example) -> list[Message]:
        """Return the run's system message, or else the example's. An empty one in the run means none."""
        if self.recipe.system is None:
            return [turn for turn in example.messages[:1] if turn.role == "system"]
        return [Message(role="system", content=self.recipe.system)] if self.recipe.system else []

    def _asked_as_a_shot(self, shot: Example, example: Example) -> list[Message]:
        """Return a shot's turns. A system message of its own may hold its item, so it opens the first of them."""
        first, *others = self._asked(shot)
        own = self._system_turns(shot)
        if own and own != self._system_turns(example):
            first = first.replace(content=f"{own[0].content}\n\n{first.content}")
        return [first, *others]

    def _asked(self, example: Example) -> list[Message]:
        """Return the prompt's turns without a system message, and with the template in place of the last question."""
        turns = [turn for place, turn in enumerate(example.messages) if place or turn.role != "system"]
        if template := self.recipe.template:
            if example.choices and CHOICES not in template_fields(template):
                template += f"\n{{{CHOICES}}}"
            last = max(place for place, turn in enumerate(turns) if turn.role == "user")
            turns[last] = turns[last].replace(content=_filled(template, example))
        return turns
