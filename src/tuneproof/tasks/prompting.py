"""Rewrites a task's prompts as a run with `method = "prompt"` asks, for evaluations, teachers and planning.

Only what the model is shown changes. The example, and so its id and its gold, stay the task's own.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tuneproof.data.cells import CHOICES, LETTERS, as_text, cell, fill, listing, named, template_fields
from tuneproof.data.example import Example, Message, folded, with_images_in
from tuneproof.tasks.prompt_recipe import PromptRecipe, Shots

PROMPT = "prompt"
"""In a template, this stands for the task's own prompt, unless the rows have a column of that name."""
MOST_CONSIDERED, SAMPLE = 10_000, 500
STOPS = " .!?\N{IDEOGRAPHIC FULL STOP}"
OPENERS = ("(", "[", "{", '"', "'", "$", "<", ">")
"""A shot's answer follows its prefill after a space, unless the prefill ends in one of these."""
ShotsFor = Callable[[Example], Sequence[Example]]
"""Gives each item its own shots."""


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
    return [with_images_in(images, shot) for shot in drawn]


def nearest_shots(count: int, examples: Sequence[Example], images: Path) -> ShotsFor:
    """Give each item the examples that are most like it, the nearest last. A repeated prompt is shown once."""
    from tuneproof.tasks.nearest import NearestTexts  # Only this needs scipy.

    text_of, firsts = _item_text(examples), dict[tuple[str, ...], int]()
    for index, example in enumerate(examples):
        firsts.setdefault(_item(text_of(example), example), index)
    items = list(firsts)
    texts = NearestTexts(item[0] for item in items)

    def shots_for(example: Example) -> list[Example]:
        own = _item(text_of(example), example)
        others = [items[place] for place in texts.nearest(own[0], count + 1) if items[place] != own]
        return [with_images_in(images, examples[firsts[item]]) for item in reversed(others[:count])]

    return shots_for


def without_the_item(shots: Sequence[Example], examples: Sequence[Example]) -> ShotsFor:
    """Give each item all of these shots from `examples`, but for one that is the item itself."""
    text_of = _item_text(examples)
    items = [_item(text_of(shot), shot) for shot in shots]

    def shots_for(example: Example) -> list[Example]:
        own = _item(text_of(example), example)
        return [shot for shot, item in zip(shots, items, strict=True) if item != own]

    return shots_for


def _item_text(examples: Sequence[Example]) -> Callable[[Example], str]:
    """Return what gives a prompt's text. The system message counts if it varies more than the rest does."""

    def text(example: Example, is_system: bool) -> str:
        return " ".join([turn.content for turn in example.messages if (turn.role == "system") == is_system])

    sample = examples[:: 1 + len(examples) // SAMPLE]
    if len({text(example, True) for example in sample}) > len({text(example, False) for example in sample}):
        return lambda example: f"{text(example, True)} {text(example, False)}"
    return lambda example: text(example, False)


def _item(text: str, example: Example) -> tuple[str, ...]:
    """Return what copies of an item share: its text but for case, spacing and the last stop, and then its images."""
    return folded(text).rstrip(STOPS), *[Path(name).name for turn in example.messages for name in turn.images]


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
    shots: Sequence[Example] | ShotsFor = ()

    def messages(self, example: Example) -> list[Message]:
        """Return the system message, then each shot as a question and its reply, and last the example's own turns."""
        turns = self._system_turns(example)
        for shot in self._shots_for(example):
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

        solved = [f"{asked(shot)} {shot.choices[LETTERS.index(shot.answer)]}" for shot in self._shots_for(example)]
        system = [turn.content for turn in self._system_turns(example)]
        return "\n\n".join(filter(None, [*system, *solved, asked(example)]))

    def _shots_for(self, example: Example) -> Sequence[Example]:
        return self.shots(example) if callable(self.shots) else self.shots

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
