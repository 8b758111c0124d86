"""Finds the items that two sources word differently, as "Where is it?" and "Ticket: Where is it?", for seen_items.py.

Two items are one if they have the same answer, and the same words once each has lost those that its source adds to
every prompt.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tuneproof.data.example import Example, folded
from tuneproof.data.splits.index import text_hash

WORD = re.compile(r"[^\W_]+|\S")


class Prompts(NamedTuple):
    examples: Callable[[], Iterable[Example]]
    columns: dict[str, Any]
    """As a data stage's recipe has them."""

    def words(self, example: Example) -> Counter[str]:
        """Leave out a system message that is the task's own, as the other rules do."""
        turns = [turn for turn in example.messages if turn.role != "system" or self.columns.get("system") is None]
        return Counter(word for turn in turns for word in [*turn.images, *WORD.findall(folded(turn.content))])

    def frame(self) -> Counter[str]:
        """Return the words that all prompts have."""
        shared: Counter[str] | None = None
        for example in self.examples():
            shared = self.words(example) if shared is None else shared & self.words(example)
            if not shared:
                break
        return shared or Counter()

    def mean_counts(self, words: list[str]) -> np.ndarray:
        return np.mean([[counts[word] for word in words] for counts in map(self.words, self.examples())], axis=0)


def reworded(held: Prompts, trained: Prompts) -> set[int]:
    """Return the positions of the `held` examples that `trained` has with other fixed words."""
    now, then = held.frame(), trained.frame()
    if not (disputed := [word for word in now | then if now[word] != then[word]]):
        return set()
    # A few prompts may all have a common word by chance. One that was added is also once more frequent on average.
    shifts = np.rint(held.mean_counts(disputed) - trained.mean_counts(disputed)).astype(int)
    shift = Counter(dict(zip(disputed, shifts.tolist(), strict=True)))

    def items(side: Prompts, added: Counter[str]) -> Iterator[tuple[int, str]]:
        for example in side.examples():
            answer = "".join(filter(str.isalnum, folded(example.answer))) or example.answer
            yield text_hash(" ".join(sorted((side.words(example) - added).elements()))), answer

    if not (shift & now or -shift & then):
        return set()
    seen = set(items(trained, -shift & then))
    # Without an answer to go by, as for unlabelled prompts, the words alone decide.
    return {row for row, item in enumerate(items(held, shift & now)) if item in seen or (item[0], "") in seen}
