"""Judges by their answers which lookalikes of a held-out item give it away, for leaks.py."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from tuneproof.data.splits.lookalikes import SUBSTANTIAL, Lookalike, Search, Side
from tuneproof.data.splits.passages import Passages
from tuneproof.data.splits.words import is_number

SAME_ANSWER = 0.8
"""An answer is repeated if this share of its word pairs is, with all its numbers."""
FEW = 2
ENOUGH = 12
"""So many lookalikes show whether they follow a pattern."""
FIRST_ROUND = 250
ROWS_PER_COPY = 20
"""What more than one in so many rows share is a wording that a model ought to learn."""
COPIED, AGREEING = 0.5, 0.75
"""Neighbours are copies if a close one gives the answer for these shares of a split, and of its items with one."""


def find_repeats(held: Sequence[Side], later: Side, keys: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yield each `later` row that repeats a `held` item, with that item's side and its row there.

    `keys` has a hash of each later row's prompt.
    """
    search, source = Search(held, later.passages), later.passages
    items: dict[int, _Item] = {}

    def item_at(place: int) -> _Item:
        if place not in items:
            items[place] = _Item(held[search.sides[place]].passages, search.passages[place], source, keys)
        return items[place]

    for passages in _rounds(later, keys):
        found: dict[int, list[Lookalike]] = defaultdict(list)
        for place, lookalike in search.lookalikes(passages):
            found[place].append(lookalike)
        for place, lookalikes in found.items():
            item_at(place).meet(lookalikes)
        # To compare every item of a template with every row of it would take quadratic time.
        search.narrow([place for place in found if items[place].follows_a_pattern()])
    repeats = [(place, repeat.passage) for place, item in sorted(items.items()) for repeat in item.repeats()]
    neighbours = search.neighbours.few(most=source.prompt_count // ROWS_PER_COPY)
    for number, split in enumerate(held):
        places = [place for place in neighbours if search.sides[place] == number]
        close = list(filter(search.neighbours.has_a_close_one, places))
        if len(close) < COPIED * len(split.rows):
            continue
        copies = {place: list(filter(item_at(place).is_answered_by, neighbours[place])) for place in places}
        copied = [place for place in close if neighbours[place][0] in copies[place]]
        copied_rows = set(split.passages.rows[search.passages[copied]])
        if len(copied_rows) >= max(FEW + 1, COPIED * len(split.rows)) and len(copied) >= AGREEING * len(close):
            repeats += [(place, passage) for place in places for passage in copies[place]]
    for place, passage in repeats:
        side = int(search.sides[place])
        held_row = int(held[side].passages.rows[search.passages[place]])
        yield int(source.rows[passage]), side, held_row


def _rounds(later: Side, keys: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the passages of these rows in rounds that double in size. Their prompts decide which, not their order."""
    passages = np.flatnonzero(np.isin(later.passages.rows, later.rows))
    draws = np.array(keys, np.uint64)[later.passages.rows[passages]] / 2**64 * len(passages)
    rounds = np.log2(1 + draws / FIRST_ROUND).astype(int)
    return (passages[rounds == number] for number in np.unique(rounds))


class _Item:
    """A held-out passage, with its lookalikes among the `later` passages."""

    def __init__(self, source: Passages, passage: int, later: Passages, keys: Sequence[int]) -> None:
        self._answers = [line.split() for line in source.answers(passage).split(b"\n") if line]
        self._words, self._later, self._keys = set(source.words(passage).tolist()), later, keys
        self._gaps: list[float] = []
        self._answering: list[Lookalike] = []
        self._prompts: set[int] = set()
        self._answering_prompts: set[int] = set()

    def meet(self, lookalikes: list[Lookalike]) -> None:
        for lookalike in lookalikes:
            self._gaps.append(lookalike.gap)
            self._prompts.add(key := self._keys[self._later.rows[lookalike.passage]])
            if self.is_answered_by(lookalike.passage):
                self._answering.append(lookalike)
                self._answering_prompts.add(key)

    def repeats(self) -> list[Lookalike]:
        """Return the lookalikes that give its answer, unless they follow a pattern that a model ought to learn.

        Many rows that share only a short phrase are such a pattern. So are rows of one template that have all sorts of
        answers: to remove just those with the item's answer would teach the model to avoid it. Even among these, a
        row that is much nearer to the item than the others is a repeat.
        """
        agreeing = len(self._answering_prompts)
        disagreeing = len(self._prompts) - agreeing
        is_template = disagreeing > FEW and 3 * disagreeing >= agreeing
        is_rare = agreeing <= min(FEW, self._later.prompt_count // ROWS_PER_COPY)
        usual_gap = fmean(self._gaps)
        return [
            lookalike
            for lookalike in self._answering
            if (not is_template and (is_rare or lookalike.weight >= SUBSTANTIAL)) or lookalike.gap < usual_gap / 2
        ]

    def follows_a_pattern(self) -> bool:
        return len(self._prompts) >= ENOUGH and 2 * len(self.repeats()) < len(self._gaps)

    def is_answered_by(self, passage: int) -> bool:
        """Tell whether that passage's answer, or what its text adds to this one's, holds one of this one's answers."""
        if self._later.is_unlabelled:  # A teacher will write its answer, which may well be this one's.
            return True
        reply = self._later.answers(passage).split()
        # Without an answer a checker grades it, so to have seen the prompt is enough.
        if not self._answers or any(_holds(reply, answer) or _holds(answer, reply) for answer in self._answers):
            return True
        added = set(self._later.words(passage).tolist()) - self._words
        return any(added.issuperset(map(self._later.vocabulary.get, answer)) for answer in self._answers)


def _holds(reply: list[bytes], answer: list[bytes]) -> bool:
    """Tell whether the reply has all of an answer's numbers, and most of its wording."""
    if len(answer) <= 1:
        return bool(answer) and answer[0] in reply
    pairs = set(pairwise(answer))
    has_numbers = all(word in reply for word in answer if is_number(word))
    return has_numbers and len(pairs.intersection(pairwise(reply))) >= SAME_ANSWER * len(pairs)
