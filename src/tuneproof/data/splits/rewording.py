"""Finds the items that two sources word differently, as "Where is it?" and "Ticket: Where is it?", for seen_items.py.

A source's frame is the words that all its prompts have. Two items are one if they have the same answer, and the same
words apart from those on which the frames disagree.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tuneproof.data.example import Example, folded
from tuneproof.data.splits.index import text_hash

WORD = re.compile(r"[^\W_]+|\S")


class Prompts(NamedTuple):
    examples: Callable[[], Iterable[Example]]
    columns: dict[str, Any]
    """As a data stage's recipe has them."""

    def words(self, example: Example) -> list[str]:
        """Leave out a system message that is the task's own, as the other rules do."""
        turns = [turn for turn in example.messages if turn.role != "system" or self.columns.get("system") is None]
        return [word for turn in turns for word in [*turn.images, *WORD.findall(folded(turn.content))]]

    def frame(self) -> Counter[str]:
        shared: Counter[str] | None = None
        for example in self.examples():
            words = Counter(self.words(example))
            shared = words if shared is None else shared & words
            if not shared:
                break
        return shared or Counter()


def reworded(held: Prompts, trained: Prompts) -> set[int]:
    """Return the positions of the `held` examples that `trained` has in another frame."""
    now, then = held.frame(), trained.frame()
    if not (disputed := {word for word in now | then if now[word] != then[word]}):
        return set()

    def core(side: Prompts, example: Example) -> int:
        return text_hash(" ".join(word for word in side.words(example) if word not in disputed))

    def answer(example: Example) -> str:
        return "".join(filter(str.isalnum, folded(example.answer))) or example.answer

    seen = {(core(trained, example), answer(example)) for example in trained.examples()}
    # Without an answer to go by, as for unlabelled prompts, the words alone decide.
    candidates = ((core(held, example), answer(example)) for example in held.examples())
    return {row for row, (words, gold) in enumerate(candidates) if (words, gold) in seen or (words, "") in seen}
